"""The tests that need a GPU, on each megatron-core release, over the torch and TransformerEngine that are installed."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import BRIDGE_ROWS, CORE_RELEASES

_CHECK = """
import sys
from importlib.util import find_spec
for name in ("torch", "transformer_engine", "transformers", "pytest"):
    if find_spec(name) is None:
        sys.exit(f"{name} is not installed in {sys.executable}")
import torch
sys.exit(0 if torch.cuda.device_count() else "torch finds no GPU")
"""


def _folder(wheel: str) -> Path:
    """One wheel, to go on the path ahead of any installed copy."""
    folder = environments.HOME / "gpu" / wheel.replace("==", "-")
    if not folder.exists():
        environments.uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, wheel)
    return folder


def _python(session: nox.Session, wheels: list[str], *arguments: str) -> None:
    path = [environments.ROOT, *map(_folder, wheels), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**run.ENV, "PYTHONPATH": os.pathsep.join(map(str, path))}
    session.run(sys.executable, "-m", *arguments, *session.posargs, env=env, external=True)


def _pytest(session: nox.Session, wheels: list[str], *arguments: str) -> None:
    _python(session, wheels, "pytest", "-q", *arguments)


@nox.session
def gpu_pairs(session: nox.Session) -> None:
    """Resume with TransformerEngine across all 121 pairs of releases: every scenario, or those named after `--`."""
    with tempfile.TemporaryDirectory() as folder:
        for verb in ("save", "resume"):
            for version in CORE_RELEASES:
                place = f"{folder}/{version}" if verb == "save" else folder
                _python(session, [f"megatron-core=={version}"], "tests.checkpoints.with_te", verb, place)


@nox.session
@nox.parametrize("version", CORE_RELEASES, ids=CORE_RELEASES)
def gpu(session: nox.Session, version: str) -> None:
    """tests/gpu on one release and through its bridges. Run nox with the Python that has TransformerEngine."""
    check = subprocess.run([sys.executable, "-c", _CHECK], capture_output=True, text=True)
    if check.returncode:
        session.error(f"the GPU tests cannot run: {check.stderr.strip()}")
    core = f"megatron-core=={version}"
    _pytest(session, [core], "tests/gpu", "--ignore=tests/gpu/bridges")
    for row in (row for row in BRIDGE_ROWS if row.core == version):
        _pytest(session, [core, f"{row.bridge}=={row.version}"], "tests/gpu/bridges")
