"""Tensors as the native module takes them: dense, in row-major order, and with their signs applied."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

# In the native module's order, and by the names that it gives them.
DTYPES = {
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "u16": torch.uint16,
    "i32": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "u64": torch.uint64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
# How many elements of a quantised row have one scale.
SCALE_GROUP = 128


def _is_packed(tensor: Tensor) -> bool:
    if tensor.data_ptr() == tensor.storage_offset() * tensor.element_size() and tensor.numel() > 0:
        raise ValueError("a tensor's storage has been freed; give it memory first")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def packed(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy. That is on the call's stream, so the allocator reuses it only afterwards."""
    # Autograd passes zeros that have no memory.
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor if _is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def packed_room(tensor: Tensor) -> Tensor:
    """The same for an output that is not read."""
    return tensor if _is_packed(tensor) else tensor.new_empty(tensor.shape)


def span(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def write_back(tensor: Tensor | None, written: Tensor | None) -> None:
    if tensor is not None and written is not None:
        if written is not tensor:
            tensor.copy_(written)
        # Autograd must know that what it may have saved is gone.
        increment_version(tensor)
