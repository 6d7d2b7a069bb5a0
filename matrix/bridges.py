"""One row for each tested pair of a bridge and a megatron-core release."""

from __future__ import annotations

from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import BRIDGE_ROWS, BridgeRow

# What megatron-bridge imports besides torch and transformers. TransformerEngine, apex and modelopt stay out.
_EXTRAS = {
    "4.57.6": ["omegaconf", "pillow"],
    "5.3.0": ["omegaconf", "pillow"],
    "5.8.1": ["omegaconf", "pillow"],
    "5.23.0": ["omegaconf", "pillow", "datasets", "pydantic"],
}


def _name(row: BridgeRow) -> str:
    return f"{row.bridge}-{row.version}-core-{row.core}"


def environment(row: BridgeRow) -> Path:
    stack = environments.stack_of(row.core)
    requirements = [f"transformers=={row.transformers}", f"numpy=={stack.numpy}.*", *_EXTRAS[row.transformers]]
    transformers = environments.layer(f"transformers-{row.transformers}", stack.python, requirements)
    wheels = [f"megatron-core=={row.core}", f"{row.bridge}=={row.version}"]
    return environments.row(_name(row), stack, wheels, [transformers])


each_row = nox.parametrize("row", BRIDGE_ROWS, ids=[_name(row) for row in BRIDGE_ROWS])


@nox.session(tags=["ci"])
@each_row
def bridges(session: nox.Session, row: BridgeRow) -> None:
    """Hugging Face weights in and out through one bridge on one core."""
    run.pytest(session, environment(row), "tests/bridges")
