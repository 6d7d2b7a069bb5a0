"""`mcompat doctor` on broken environments that the tests build from real wheels."""

from __future__ import annotations

import nox

from matrix import bridges, environments, run
from matrix.core import each_core
from mcompat.versions.table import BRIDGE_ROWS, CORE_RELEASES, MEGATRON_BRIDGE, BridgeRow

_ONE_CORE_BACK = [
    row._replace(core=CORE_RELEASES[CORE_RELEASES.index(row.core) - 1])
    for row in BRIDGE_ROWS
    if row.bridge == MEGATRON_BRIDGE and row.core != "0.17.1"  # the core before that is tested on another Python
]


@nox.session(tags=["ci"])
def doctor(session: nox.Session) -> None:
    """Each finding, in a virtual environment of its own."""
    run.pytest(session, environments.core("0.16.1"), "tests/doctor")


@nox.session(tags=["full"])
@each_core
def doctor_release(session: nox.Session, version: str) -> None:
    """`--deep`, and what the doctor says fails without a backend, on one megatron-core release."""
    run.pytest(session, environments.core(version), "tests/doctor/test_this_release.py", slow=True)


@nox.session(tags=["full"])
@nox.parametrize("row", _ONE_CORE_BACK, ids=[row.version for row in _ONE_CORE_BACK])
def doctor_pair(session: nox.Session, row: BridgeRow) -> None:
    """Whether the doctor is right about each megatron-bridge release on the core before its own."""
    run.pytest(session, bridges.environment(row), "tests/doctor/test_this_bridge.py", slow=True)
