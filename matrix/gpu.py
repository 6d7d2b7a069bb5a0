"""The tests that need a GPU, on each megatron-core release, over the torch and TransformerEngine that are installed."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import nox
from nox.command import CommandFailed

from matrix import bridges, environments, run
from mcompat.versions.table import BRIDGE_ROWS, CORE, CORE_RELEASES, BridgeRow

_CHECK = """
import sys
from importlib.util import find_spec
for name in ("torch", "numpy", "transformer_engine", "transformers", "pytest"):
    if find_spec(name) is None:
        sys.exit(f"{name} is not installed in {sys.executable}")
import torch
sys.exit(0 if torch.cuda.device_count() else "torch finds no GPU")
"""


def _folder(name: str, *requirements: str) -> Path:
    """Packages to go on the path ahead of any installed copy."""
    folder = environments.HOME / "gpu" / sys.implementation.cache_tag / name
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.part")
        environments.uv("pip", "install", "--python", sys.executable, "--target", unfinished, *requirements)
        unfinished.rename(folder)
    return folder


def _wheel(package: str, version: str) -> Path:
    return _folder(f"{package}-{version}", "--no-deps", f"{package}=={version}")


def _bridge(row: BridgeRow) -> list[Path]:
    """The bridge and its own transformers: no one release of that serves them all."""
    needed = bridges.requirements(row, metadata.version("numpy"))
    return [_wheel(row.bridge, row.version), _folder(f"transformers-{row.transformers}", *needed)]


def _python(session: nox.Session, folders: list[Path], *arguments: str) -> None:
    path = [environments.ROOT, *folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**run.ENV, "PYTHONPATH": os.pathsep.join(map(str, path))}
    session.run(sys.executable, "-m", *arguments, *session.posargs, env=env, external=True)


@nox.session
def gpu_pairs(session: nox.Session) -> None:
    """Resume with TransformerEngine across all 121 pairs of releases: every scenario, or those named after `--`."""
    with tempfile.TemporaryDirectory() as folder:
        for verb in ("save", "resume"):
            for version in CORE_RELEASES:
                place = f"{folder}/{version}" if verb == "save" else folder
                _python(session, [_wheel(CORE, version)], "tests.checkpoints.with_te", verb, place)


@nox.session
@nox.parametrize("version", CORE_RELEASES, ids=CORE_RELEASES)
def gpu(session: nox.Session, version: str) -> None:
    """tests/gpu on one release and through its bridges. Run nox with the Python that has TransformerEngine."""
    check = subprocess.run([sys.executable, "-c", _CHECK], capture_output=True, text=True)
    if check.returncode:
        session.error(f"the GPU tests cannot run: {check.stderr.strip()}")
    parts: dict[str, tuple[list[Path], list[str]]] = {CORE: ([], ["tests/gpu", "--ignore=tests/gpu/bridges"])}
    parts |= {row.bridge: (_bridge(row), ["tests/gpu/bridges"]) for row in BRIDGE_ROWS if row.core == version}
    failed = []
    for name, (folders, tests) in parts.items():
        try:
            _python(session, [_wheel(CORE, version), *folders], "pytest", "-q", *tests)
        except CommandFailed:  # time on a GPU is dear, so one run reports on every part
            failed.append(name)
    if failed:
        session.error(f"tests failed with {', '.join(failed)}")
