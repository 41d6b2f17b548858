"""One rank of a client that opens NCCL by its path, and binds the 16 symbols that vLLM's does.

Its arguments are the folder in which the ranks meet, the NCCL that PyTorch would have loaded, and the library to open.
"""

import ctypes
import os
import sys
import time
from array import array
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

FLOAT32, SUM, MAX, WIN_COLL_SYMMETRIC = 7, 0, 2, 1
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
COUNT, BUFFER_BYTES, PERIOD = 1000, 2**23, 251


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


# Two buffers, the count and the type. A call ends with the communicator and the stream.
DATA, WHERE = [c_void_p, c_void_p, c_size_t, c_int], [c_void_p, c_void_p]
SIGNATURES: dict[str, list[Any]] = {
    "GetErrorString": [c_int],
    "GetVersion": [POINTER(c_int)],
    "GetUniqueId": [POINTER(UniqueId)],
    "CommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "AllReduce": [*DATA, c_int, *WHERE],
    "Reduce": [*DATA, c_int, c_int, *WHERE],
    "AllGather": [*DATA, *WHERE],
    "ReduceScatter": [*DATA, c_int, *WHERE],
    "Send": [*DATA[1:], c_int, *WHERE],
    "Recv": [*DATA[1:], c_int, *WHERE],
    "Broadcast": [*DATA, c_int, *WHERE],
    "CommDestroy": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "CommWindowRegister": [c_void_p, c_void_p, c_size_t, POINTER(c_void_p), c_int],
    "CommWindowDeregister": [c_void_p, c_void_p],
}


class Nccl:
    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self.functions = {name: getattr(library, f"nccl{name}") for name in SIGNATURES}
        for name, function in self.functions.items():
            function.argtypes, function.restype = SIGNATURES[name], c_char_p if name == "GetErrorString" else c_int

    def __call__(self, name: str, *arguments: object) -> None:
        status = self.functions[name](*arguments)
        assert status == 0, f"nccl{name}: {self.functions['GetErrorString'](status).decode()}"


class Cuda:
    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        gpus, device, context, self.stream = c_int(), c_int(), c_void_p(), c_void_p()
        self("Init", 0)
        self("DeviceGetCount", byref(gpus))
        self("DeviceGet", byref(device), RANK % gpus.value)
        self("DevicePrimaryCtxRetain", byref(context), device)
        self("CtxSetCurrent", context)
        # A blocking stream, which the copies wait for.
        self("StreamCreate", byref(self.stream), 0)

    def __call__(self, name: str, *arguments: object) -> None:
        status = getattr(self.driver, f"cu{name}")(*arguments)
        assert status == 0, f"cu{name} returned {status}"

    def write(self, buffer: c_void_p, data: bytes) -> None:
        self("MemcpyHtoD_v2", buffer, data, c_size_t(len(data)))

    def expect(self, buffer: c_void_p, right: bytes) -> None:
        found = ctypes.create_string_buffer(len(right))
        self("MemcpyDtoH_v2", found, buffer, c_size_t(len(right)))
        assert found.raw == right


def repeated(period: Iterable[int], count: int, start: int = 0) -> bytes:
    return (array("f", period) * ((start + count) // PERIOD + 1))[start : start + count].tobytes()


def inputs(rank: int) -> range:
    return range(1000 * rank, 1000 * rank + PERIOD)


def share_id(nccl: Nccl, folder: Path) -> UniqueId:
    if RANK == 0:
        nccl("GetUniqueId", byref(made := UniqueId()))
        (folder / "new_id").write_bytes(bytes(made))
        (folder / "new_id").rename(folder / "id")
    while not (folder / "id").exists():
        time.sleep(0.01)
    return UniqueId.from_buffer_copy((folder / "id").read_bytes())


def main(folder: str, loaded: str, opened: str) -> None:
    real, nccl, cuda = ctypes.CDLL(loaded), Nccl(opened), Cuda()
    version, real_version, comm = c_int(), c_int(), c_void_p()
    nccl("GetVersion", byref(version))
    assert real.ncclGetVersion(byref(real_version)) == 0 and version.value == real_version.value
    assert nccl.functions["GetErrorString"](0) == b"no error"
    nccl("CommInitRank", byref(comm), SIZE, share_id(nccl, Path(folder)), RANK)

    send, recv, message, symmetric, window = (c_void_p() for _ in range(5))
    for buffer in send, recv, message:
        cuda("MemAlloc_v2", byref(buffer), c_size_t(BUFFER_BYTES))
    where, last = (comm, cuda.stream), SIZE - 1
    sums = [sum(column) for column in zip(*map(inputs, range(SIZE)), strict=True)]
    cuda.write(send, repeated(inputs(RANK), SIZE * COUNT))

    def check(name: str, *arguments: int, right: bytes) -> None:
        cuda.write(recv, b"\xa5" * len(right))
        nccl(name, send, recv, COUNT, FLOAT32, *arguments, *where)
        cuda.expect(recv, right)

    check("AllReduce", SUM, right=repeated(sums, COUNT))
    check("AllReduce", MAX, right=repeated(inputs(last), COUNT))
    check("AllGather", right=b"".join(repeated(inputs(rank), COUNT) for rank in range(SIZE)))
    check("ReduceScatter", SUM, right=repeated(sums, COUNT, start=RANK * COUNT))
    check("Broadcast", last, right=repeated(inputs(last), COUNT))
    check("Reduce", SUM, last, right=repeated(sums, COUNT) if RANK == last else b"\xa5" * 4 * COUNT)

    cuda.write(recv, b"\xa5" * 4 * COUNT)
    nccl("GroupStart")
    nccl("Send", send, COUNT, FLOAT32, (RANK + 1) % SIZE, *where)
    nccl("AllReduce", send, recv, COUNT, FLOAT32, SUM, *where)
    nccl("Recv", message, COUNT, FLOAT32, (RANK - 1) % SIZE, *where)
    nccl("GroupEnd")
    cuda.expect(recv, repeated(sums, COUNT))
    cuda.expect(message, repeated(inputs((RANK - 1) % SIZE), COUNT))

    # vLLM's allocator is linked to NCCL itself.
    assert real.ncclMemAlloc(byref(symmetric), c_size_t(BUFFER_BYTES)) == 0
    nccl("CommWindowRegister", comm, symmetric, BUFFER_BYTES, byref(window), WIN_COLL_SYMMETRIC)
    cuda.write(symmetric, repeated(inputs(RANK), BUFFER_BYTES // 4))
    nccl("AllReduce", symmetric, symmetric, BUFFER_BYTES // 4, FLOAT32, SUM, *where)
    cuda.expect(symmetric, repeated(sums, BUFFER_BYTES // 4))
    # After this call no peer is still at work on the window.
    check("AllReduce", SUM, right=repeated(sums, COUNT))
    nccl("CommWindowDeregister", comm, window)
    nccl("CommDestroy", comm)
    print("all is right", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
