"""Installs of the built wheel, `mcompat run`, and a local Ray."""

from __future__ import annotations

import nox

from matrix import environments, run

_CORE = "0.16.1"
# Pinned: tests/workers/programs/local_ray.py keeps this release from contacting anything but loopback.
_RAY = "ray==2.61.0"


@nox.session(tags=["ci"])
def workers(session: nox.Session) -> None:
    """Patches reach child processes, torchrun ranks and Ray actors, from a really built wheel."""
    stack = environments.stack_of(_CORE)
    tools = environments.layer("workers", stack.python, [_RAY, "pip"])
    python = environments.row("workers", stack, [f"megatron-core=={_CORE}", "uv"], [tools])
    run.pytest(session, python, "tests/workers")
