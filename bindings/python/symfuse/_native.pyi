"""The Rust side. It takes a contiguous tensor as its address and bytes, and waits without the GIL."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias, final

from typing_extensions import Self

__all__ = [
    "VERSION",
    "Error",
    "Library",
    "Pool",
    "Rank",
    "Settings",
    "Window",
    "World",
    "build",
    "check_nccl",
    "prepare_shared_gpu",
    "unique_id",
]

_Span: TypeAlias = tuple[int, int]
_Rows: TypeAlias = tuple[int, int, bool]
_Path: TypeAlias = str | PathLike[str]

VERSION: str

class Error(RuntimeError):
    """A rank has failed, or cannot do what was asked."""

@final
class Settings:
    def __new__(
        cls,
        timeout: float | None,
        algorithm: str,
        staging_bytes: int | None,
        tuning_file: _Path | None,
        recoverable: bool,
        check_races: bool,
    ) -> Self: ...

@final
class World:
    @staticmethod
    def join(id: bytes, rank: int, size: int, device: int, settings: Settings) -> World: ...
    @staticmethod
    def gpu(devices: Sequence[int], settings: Settings) -> World: ...
    @staticmethod
    def cpu(ranks: int, settings: Settings) -> World: ...
    def rank(self, index: int) -> Rank: ...
    def each(self, work: Callable[[int], bool]) -> None: ...

@final
class Rank:
    def collective(self, request: tuple[int, int, int, int], send: _Span | None, recv: _Span, stream: int) -> None: ...
    def norm(
        self,
        norm: tuple[tuple[bool, bool, bool, bool], int, tuple[float, float, float]],
        spans: Sequence[_Span],
        stream: int,
    ) -> None: ...
    def load(self, library: Library, index: int, options: Mapping[str, object]) -> int: ...
    def launch(
        self,
        number: int,
        arguments: tuple[Sequence[_Span], Sequence[int], Sequence[float]],
        shape: tuple[Sequence[int], Sequence[int], int],
        stream: int,
    ) -> None: ...
    def new_moe(self, settings: Mapping[str, object]) -> tuple[int, tuple[int, int], int]: ...
    def dispatch(
        self, number: int, call: tuple[_Rows, bool, int], spans: Sequence[_Span | None], stream: int
    ) -> None: ...
    def combine(self, number: int, call: _Rows, spans: Sequence[_Span | None], stream: int) -> None: ...
    def new_all_to_all(self, max_bytes: int, max_blocks: int | None) -> int: ...
    def all_to_all(self, number: int, call: tuple[int, bool], spans: Sequence[_Span], stream: int) -> None: ...
    def refuse(self, part: int | None, stream: int) -> None: ...
    def alloc(self, bytes: int) -> Window: ...
    def check(self) -> None: ...
    def synchronize(self) -> None: ...
    def barrier(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class Window:
    @property
    def address(self) -> int: ...

@final
class Pool:
    def __new__(cls, window: Window, device: int) -> Self: ...
    @property
    def functions(self) -> tuple[int, int]: ...

@final
class Library:
    def __new__(cls, folder: _Path) -> Self: ...
    def kernels(self) -> list[tuple[str, list[tuple[str, str, str, int, int]]]]: ...

def build(folder: _Path, work_dir: _Path, archs: Sequence[str], features: Sequence[str]) -> tuple[Path, str]: ...
def check_nccl() -> None: ...
def prepare_shared_gpu(ranks: int) -> None: ...
def unique_id() -> bytes: ...
