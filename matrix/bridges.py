"""One row for each tested pair of a bridge and a megatron-core release."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import BRIDGE_ROWS, MEGATRON_BRIDGE, BridgeRow

# The releases that were written for transformers 4, under 5.
_TRANSFORMERS_5 = [
    row._replace(transformers="5.3.0")
    for row in BRIDGE_ROWS
    if row.bridge == MEGATRON_BRIDGE and row.transformers.startswith("4")
]

# CI takes mbridge on the oldest and the newest core, and three releases of megatron-bridge.
_MBRIDGE_IN_CI = ("0.11.0", "0.21.0")
_MEGATRON_BRIDGE_IN_CI = ("0.3.1", "0.6.2", "0.8.0")

# What megatron-bridge imports besides torch and transformers. TransformerEngine, apex and modelopt stay out.
_EXTRAS = ("omegaconf", "pillow")
_EXTRAS_OF = {"5.23.0": ("datasets", "pydantic")}


def name(row: BridgeRow) -> str:
    pair = f"{row.bridge}-{row.version}-core-{row.core}"
    return pair if row in BRIDGE_ROWS else f"{pair}-transformers-{row.transformers}"


def requirements(row: BridgeRow, numpy: str) -> list[str]:
    return [f"transformers=={row.transformers}", f"numpy=={numpy}", *_EXTRAS, *_EXTRAS_OF.get(row.transformers, ())]


def environment(row: BridgeRow, *more: str) -> Path:
    stack = environments.stack_of(row.core)
    needed = requirements(row, f"{stack.numpy}.*")
    transformers = environments.layer(f"transformers-{row.transformers}", stack.python, needed)
    wheels = [f"megatron-core=={row.core}", f"{row.bridge}=={row.version}"]
    return environments.row(f"{name(row)}-more" if more else name(row), stack, [*wheels, *more], [transformers])


def _in_ci(row: BridgeRow) -> bool:
    return row.version in _MEGATRON_BRIDGE_IN_CI if row.bridge == MEGATRON_BRIDGE else row.core in _MBRIDGE_IN_CI


def _each(rows: Sequence[BridgeRow]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    in_ci = [name(row) for row in rows if _in_ci(row)]
    return nox.parametrize("row", run.tiers([name(row) for row in rows], in_ci, rows))


@nox.session
@_each(BRIDGE_ROWS)
def bridges(session: nox.Session, row: BridgeRow) -> None:
    """Hugging Face weights in and out through one bridge on one core."""
    run.pytest(session, environment(row), "tests/bridges")


@nox.session
@_each(_TRANSFORMERS_5)
def bridges_transformers5(session: nox.Session, row: BridgeRow) -> None:
    """A megatron-bridge release of the time of transformers 4, under transformers 5."""
    files = ("test_rope_theta.py", "with_megatron_bridge/test_qwen3_vl.py")
    run.pytest(session, environment(row), *(f"tests/bridges/{file}" for file in files))


@nox.session
@nox.parametrize("row", [*BRIDGE_ROWS, *_TRANSFORMERS_5], ids=[name(row) for row in (*BRIDGE_ROWS, *_TRANSFORMERS_5)])
def bridges_full(session: nox.Session, row: BridgeRow) -> None:
    """`bridges` with its slow tests. Two rows download SmolLM2."""
    # Under transformers 5 those releases refuse Gemma 3, and their Qwen2.5-VL raises.
    families = ("-k", "not (gemma or qwen2_5_vl or qwen-vl-arguments)") if row in _TRANSFORMERS_5 else ()
    run.pytest(session, environment(row), "tests/bridges", *families, slow=True)


_MEGATRON_BRIDGE_ROWS = [row for row in BRIDGE_ROWS if row.bridge == MEGATRON_BRIDGE]
_RECORDED = [row for row in BRIDGE_ROWS if row.bridge == MEGATRON_BRIDGE or row.core == "0.16.1"]


@nox.session(tags=["full"])
@nox.parametrize("row", _MEGATRON_BRIDGE_ROWS, ids=[name(row) for row in _MEGATRON_BRIDGE_ROWS])
def bridges_lora(session: nox.Session, row: BridgeRow) -> None:
    """megatron-bridge's LoRA against peft's."""
    python = environment(row, "peft==0.22.0", "accelerate==1.16.0")
    run.pytest(session, python, "tests/bridges/with_megatron_bridge/test_lora.py", slow=True)


@nox.session
@nox.parametrize("row", _RECORDED, ids=[name(row) for row in _RECORDED])
def bridges_families(session: nox.Session, row: BridgeRow) -> None:
    """Record each family's verdict anew. `python -m matrix.reference` then writes docs/families.md."""
    run.python(session, environment(row), "-m", "tests.bridges.families", *session.posargs)
