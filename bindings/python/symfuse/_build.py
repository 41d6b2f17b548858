"""A device crate's kernels: building them, and finding them by name."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from symfuse import _checks as check
from symfuse import _native

Arch = Literal["sm_80", "sm_90", "sm_100f"]


class Parameter(NamedTuple):
    """Its *item* is the value itself, or what it points to."""

    name: str
    kind: str
    item: str
    item_bytes: int
    item_alignment: int

    def __str__(self) -> str:
        return f"{self.name}: {self.item if self.kind == 'Value' else f'{self.kind}<{self.item}>'}"


class Kernels:
    """A device crate's kernels, for GPUs and simulated ranks. `Communicator.load` takes one by its name.

    `Kernels(folder)` opens the `folder` of an earlier `build`, or a copy of it, and needs no Rust. It runs code from
    there, as an import does.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        check.of_type("folder", folder, (str, os.PathLike), "a path")
        self.folder = Path(folder).expanduser()
        self._library = _native.Library(self.folder)
        self._declared = {
            name: (index, [Parameter(*parameter) for parameter in parameters])
            for index, (name, parameters) in enumerate(self._library.kernels())
        }

    @property
    def names(self) -> list[str]:
        """A generic kernel has one for each instance."""
        return sorted(self._declared)

    def __repr__(self) -> str:
        declarations = (f"{name}({', '.join(map(str, self._declared[name][1]))})" for name in self.names)
        return f"<Kernels {'; '.join(declarations)}>"


def build(
    crate: str | os.PathLike[str],
    *,
    features: Iterable[str] = (),
    archs: Iterable[Arch] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
) -> Kernels:
    """Compiles a device crate with Cargo. All ranks may call it at once; if nothing has changed it takes a second.

    Args:
        crate: The folder that has its `Cargo.toml`. Its `symfuse-kernels` must be of this package's version.
        features: Its Cargo features.
        archs: What to compile for. By default that is this machine's GPUs, or sm_80 and sm_90 if there is none.
        work_dir: Where the results go, by default `target/symfuse` in `crate`.
    """
    check.of_type("crate", crate, (str, os.PathLike), "a path")
    crate = Path(crate).expanduser()
    work_dir = crate / "target/symfuse" if work_dir is None else Path(work_dir).expanduser()
    archs = _archs_of_this_machine() if archs is None else archs
    folder, compiler_warnings = _native.build(crate, work_dir, listed("archs", archs), listed("features", features))
    if compiler_warnings:
        warnings.warn(compiler_warnings, stacklevel=2)
    return Kernels(folder)


def listed(name: str, names: Iterable[str]) -> list[str]:
    """One name stands for itself, not for its letters."""
    check.of_type(name, names, Iterable, "a list of names")
    return [names] if isinstance(names, str) else list(names)


def _archs_of_this_machine() -> list[Arch]:
    majors = {torch.cuda.get_device_capability(index)[0] for index in range(torch.cuda.device_count())} or {8, 9}
    archs: dict[Arch, bool] = {"sm_80": min(majors) < 9, "sm_90": max(majors) >= 9, "sm_100f": 10 in majors}
    return [arch for arch, is_needed in archs.items() if is_needed]
