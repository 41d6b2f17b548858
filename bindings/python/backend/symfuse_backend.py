"""Builds the wheel with maturin, and adds the `symfuse` command and libsymfuse_nccl.so, which maturin cannot build.

`SYMFUSE_PROFILE=dev` builds them with Cargo's profile of that name.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import maturin
from maturin import get_requires_for_build_wheel, prepare_metadata_for_build_wheel

__all__ = ["build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]

# pip puts these in the environment's `bin` and `lib`.
_EXTRAS = [Path("target/wheel-data/scripts/symfuse"), Path("target/wheel-data/data/lib/libsymfuse_nccl.so")]
# maturin looks for their folder even to write the metadata.
for _extra in _EXTRAS:
    _extra.parent.mkdir(parents=True, exist_ok=True)


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, object] | None = None, metadata_directory: str | None = None
) -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("building symfuse needs Rust; install it with rustup, or install a wheel that is built")
    profile = os.environ.get("SYMFUSE_PROFILE", "release")
    subprocess.run(["scripts/install-rust-src"], check=True)
    built = _build_extras(profile)
    for extra in _EXTRAS:
        subprocess.run(["strip", "-o", extra, built[extra.name]], check=True)
    settings = {"maturin.build-args": ["--profile", profile, "--strip"], **(config_settings or {})}
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def _build_extras(profile: str) -> dict[str, str]:
    """The path of each file that Cargo has built, by its name."""
    # These packages select the features of `make install`, so the two share their work.
    selection = ["-p", "symfuse", "-p", "symfuse-capi", "-p", "symfuse-nccl", "--features", "symfuse/cli-ptx"]
    cargo = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics", *selection]
    messages = map(json.loads, subprocess.run(cargo, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    return {Path(file).name: file for message in messages for file in message.get("filenames", [])}
