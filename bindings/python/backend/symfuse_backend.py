"""Builds the wheel with maturin, and adds the `symfuse` command, which maturin cannot build beside a module.

`SYMFUSE_PROFILE=dev` builds both with Cargo's profile of that name.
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

_SCRIPTS = Path("target/wheel-data/scripts")
# maturin looks for it even to write the metadata.
_SCRIPTS.mkdir(parents=True, exist_ok=True)


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, object] | None = None, metadata_directory: str | None = None
) -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("building symfuse needs Rust; install it with rustup, or install a wheel that is built")
    profile = os.environ.get("SYMFUSE_PROFILE", "release")
    subprocess.run(["scripts/install-rust-src"], check=True)
    subprocess.run(["strip", "-o", _SCRIPTS / "symfuse", _build_command(profile)], check=True)
    settings = {"maturin.build-args": ["--profile", profile, "--strip"], **(config_settings or {})}
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def _build_command(profile: str) -> str:
    # These packages select the features of `make install`, so the two share their work.
    selection = ["-p", "symfuse", "-p", "symfuse-capi", "--features", "symfuse/cli-ptx", "--bin", "symfuse"]
    cargo = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics", *selection]
    messages = map(json.loads, subprocess.run(cargo, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))
