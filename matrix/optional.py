"""Rows in which an optional package of Megatron's is absent, old or present."""

from __future__ import annotations

import json
import os
from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import CORE_RELEASES

_RELEASES = [version for version in CORE_RELEASES if environments.stack_of(version).python == "3.12"]
# The module that needs triton moved after 0.18, and the asynchronous writer left after 0.19.
_IN_CI = ("0.18.2", "0.21.0")
_PACKAGES = {
    "resiliency-0.4": "nvidia-resiliency-ext==0.4.1",
    "resiliency-0.5": "nvidia-resiliency-ext==0.5.0",
    "resiliency-0.6": "nvidia-resiliency-ext==0.6.0",
    "resiliency-0.7": "nvidia-resiliency-ext==0.7.1",
    "memory-saver": "torch-memory-saver==0.0.9",
}
# These wheels ask for a recent glibc, for compiled parts that the tests never load.
_WHEEL_ONLY = ("--no-deps", "--python-platform", "x86_64-manylinux_2_39")


def without_triton(version: str) -> Path:
    """torch's Linux wheel depends on triton, so link to everything else in the stack instead of installing it again."""
    on = environments.stack_of(version)
    python = environments.plain(f"no-triton-{version}", on.python, ["wrapt"], project=False)
    packages = environments.site_packages(python)
    for source in map(environments.site_packages, (environments.stack(on), environments.core(version))):
        for entry in source.iterdir():
            link = packages / entry.name
            if not entry.name.startswith("triton") and entry.suffix != ".pth" and not os.path.lexists(link):
                link.symlink_to(entry)
    return python


@nox.session
@nox.parametrize("version", run.tiers(_RELEASES, _IN_CI))
def optional(session: nox.Session, version: str) -> None:
    """One release without triton, and beside old and recent nvidia-resiliency-ext and torch_memory_saver."""
    layers = {name: environments.layer(name, "3.12", [*_WHEEL_ONLY, wheel]) for name, wheel in _PACKAGES.items()}
    session.env["OPTIONAL_PACKAGES"] = json.dumps({n: str(environments.site_packages(p)) for n, p in layers.items()})
    run.pytest(session, without_triton(version), "tests/optional")
