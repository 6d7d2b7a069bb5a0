"""Build the matrix's environments with uv. Each row is a thin venv over one shared install of torch."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from mcompat.versions.table import CORE_ROWS, Stack

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("MCOMPAT_MATRIX_HOME", ROOT / ".nox" / "envs")).resolve()

TEST_TOOLS = ("pytest>=8", "hypothesis", "packaging", "rich", "wrapt")


def uv(*args: str | Path) -> None:
    env = dict(os.environ)
    if "PIP_FIND_LINKS" in env:
        env.setdefault("UV_FIND_LINKS", env["PIP_FIND_LINKS"])
    subprocess.run([shutil.which("uv") or Path(sys.executable).with_name("uv"), "--quiet", *args], env=env, check=True)


def _interpreter(version: str) -> str:
    """A path if pyenv has the version, whose shims work only once selected; otherwise uv finds one or fails."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return str(next(iter(sorted(pyenv.glob(f"versions/{version}.*/bin/python"))), version))


def site_packages(python: Path) -> Path:
    return next(python.parent.parent.glob("lib/python*/site-packages"))


@contextlib.contextmanager
def _building(name: str, python: str, recipe: object) -> Iterator[tuple[Path, bool]]:
    """Yields the venv's interpreter and whether it is new. A venv is kept for as long as its recipe stays the same."""
    HOME.mkdir(parents=True, exist_ok=True)
    folder, wanted = HOME / name, json.dumps([python, recipe])
    stamp = folder / "recipe.json"
    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stale = not stamp.exists() or stamp.read_text() != wanted
        if stale:
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--no-project", "--python", _interpreter(python), folder)
        yield folder / "bin" / "python", stale
        stamp.write_text(wanted)


def plain(name: str, python: str, requirements: Sequence[str], *, project: bool = True) -> Path:
    """A self-contained environment. Returns its interpreter."""
    with _building(name, python, [requirements, project]) as (interpreter, new):
        if new:
            uv("pip", "install", "--python", interpreter, *requirements, *(("-e", ROOT) if project else ()))
    return interpreter


def stack(stack: Stack) -> Path:
    """torch, numpy and the test tools."""
    requirements = [f"torch=={stack.torch}", f"numpy=={stack.numpy}.*", "einops", "psutil", "pyyaml", *TEST_TOOLS]
    return plain(f"stack-{stack.name}", stack.python, requirements, project=False)


def layer(name: str, python: str, requirements: Sequence[str]) -> Path:
    """Packages that several rows share, such as one transformers release. None of them may depend on torch."""
    return plain(f"layer-{name}-{python}", python, requirements, project=False)


def row(name: str, on: Stack, wheels: Sequence[str], layers: Sequence[Path] = ()) -> Path:
    """mcompat and `wheels`, without their dependencies, over a stack and any layers. Returns the interpreter."""
    shared = [str(site_packages(python)) for python in (stack(on), *layers)]
    with _building(name, on.python, [wheels, shared]) as (interpreter, new):
        if new:
            uv("pip", "install", "--python", interpreter, "--no-deps", *wheels, "-e", ROOT)
            # Python reads .pth files in name order, and mcompat's own may need what these folders hold.
            (site_packages(interpreter) / "0-shared.pth").write_text("\n".join(shared) + "\n")
    return interpreter


def stack_of(core: str) -> Stack:
    return next(row.stack for row in CORE_ROWS if row.core == core)


def core(version: str) -> Path:
    """The row with one megatron-core release and nothing else."""
    return row(f"core-{version}", stack_of(version), [f"megatron-core=={version}"])
