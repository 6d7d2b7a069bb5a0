"""The one table of tested releases. nox, the doctor and the docs all read it."""

from __future__ import annotations

from typing import NamedTuple

CORE = "megatron-core"
MEGATRON_BRIDGE = "megatron-bridge"
MBRIDGE = "mbridge"

PYTHONS = ("3.10", "3.11", "3.12", "3.13")


class Stack(NamedTuple):
    """An interpreter with its torch and numpy, installed once and shared by every row that uses it."""

    name: str
    python: str
    torch: str
    numpy: str


class CoreRow(NamedTuple):
    core: str
    stack: Stack


class BridgeRow(NamedTuple):
    bridge: str
    version: str
    core: str
    transformers: str


PY311 = Stack("py311", python="3.11", torch="2.13.0", numpy="2")
PY312 = Stack("py312", python="3.12", torch="2.13.0", numpy="2")
TORCH26 = Stack("torch26", python="3.11", torch="2.6.0", numpy="1")

CORE_ROWS = (
    CoreRow("0.11.0", PY311),
    CoreRow("0.12.3", PY311),
    CoreRow("0.13.1", PY311),
    CoreRow("0.14.0", PY311),
    CoreRow("0.15.3", PY311),
    CoreRow("0.16.1", PY311),
    CoreRow("0.17.1", PY312),
    CoreRow("0.18.2", PY312),
    CoreRow("0.19.2", PY312),
    CoreRow("0.20.1", PY312),
    CoreRow("0.21.0", PY312),
)
CORE_RELEASES = tuple(row.core for row in CORE_ROWS)

# Each has been run with every core above, on a GPU.
TE_RELEASES = ("2.10.0", "2.21.0")

# The oldest core on the torch and numpy of its own time.
ERA_ROW = CoreRow("0.11.0", TORCH26)

BRIDGE_ROWS = (
    *(BridgeRow(MBRIDGE, "0.15.1", core, "4.57.6") for core in CORE_RELEASES[:6]),
    *(BridgeRow(MBRIDGE, "0.15.1", core, "5.8.1") for core in CORE_RELEASES[6:]),
    BridgeRow(MEGATRON_BRIDGE, "0.2.0rc6", "0.15.3", "4.57.6"),
    BridgeRow(MEGATRON_BRIDGE, "0.3.1", "0.16.1", "4.57.6"),
    BridgeRow(MEGATRON_BRIDGE, "0.4.2", "0.17.1", "5.3.0"),
    BridgeRow(MEGATRON_BRIDGE, "0.5.1", "0.18.2", "5.8.1"),
    BridgeRow(MEGATRON_BRIDGE, "0.6.2", "0.19.2", "5.8.1"),
    BridgeRow(MEGATRON_BRIDGE, "0.8.0", "0.21.0", "5.23.0"),
)

ENGINE_RELEASES = {"vllm": "0.21.0", "sglang": "0.5.12.post1"}


def tested_releases(package: str) -> tuple[str, ...]:
    """The tested releases of a package, oldest first; empty for a package that the table does not track."""
    if package == CORE:
        return CORE_RELEASES
    return tuple(dict.fromkeys(row.version for row in BRIDGE_ROWS if row.bridge == package))
