"""Save on one release and resume on another."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence

import nox

from matrix import environments, run
from mcompat.versions.table import CORE_RELEASES, ERA_ROW

# Each release, and those whose checkpoints it resumes. Every change of format lies between the two of some pair,
# in both directions: the groups' identity (0.13, 0.14, 0.19, 0.21), the index class (0.15), flattened shards and
# the groups' spelling (0.16), the common state (0.19) and the buckets' names (0.20).
_BOUNDARIES = {
    "0.11.0": ("0.15.3", "0.21.0"),
    "0.15.3": ("0.11.0", "0.16.1"),
    "0.16.1": ("0.15.3", "0.21.0"),
    "0.21.0": ("0.11.0", "0.16.1"),
}
_IN_CI = (
    *("plain", "plain-bf16-moe-critic", "distributed", "distributed-bf16-moe-critic", "distributed-decoupled-rate"),
    *("data-to-tensor-parallel", "expert-parallel", "fused", "fused-buckets", "remainders"),
    "gathered-to-gathered",
)


def _pairs(session: nox.Session, sources: Mapping[str, Sequence[str]], scenarios: Sequence[str], draws: str) -> None:
    """One process for each release saves everything, and then one for each resumes everything."""
    session.env.update(RESUME_RELEASES=" ".join(sources), RESUME_SEEDS=os.environ.get("RESUME_SEEDS", draws))
    with tempfile.TemporaryDirectory() as folder:
        for version in sources:
            saver = ("-m", "tests.checkpoints.save_all", f"{folder}/{version}", *scenarios)
            run.python(session, environments.core(version), *saver)
        for version, others in sources.items():
            session.env["SAVED_CHECKPOINTS"] = os.pathsep.join(f"{folder}/{other}" for other in others)
            run.python(session, environments.core(version), "-m", "pytest", "-q", "tests/checkpoints/test_pairs.py")


@nox.session(tags=["ci"])
def checkpoints(session: nox.Session) -> None:
    """The `mcompat checkpoint` commands, and a pair of releases across each change of format, in each direction."""
    run.pytest(session, environments.core("0.16.1"), "tests/distcp")
    _pairs(session, _BOUNDARIES, _IN_CI, "0:16")


@nox.session(tags=["full"])
def checkpoint_pairs(session: nox.Session) -> None:
    """All 121 pairs of releases, with every scenario or those named after `--`, and 600 random draws."""
    _pairs(session, dict.fromkeys(CORE_RELEASES, CORE_RELEASES), session.posargs, "0:600")


@nox.session
def checkpoint_fixtures(session: nox.Session) -> None:
    """Write tests/checkpoints/fixtures again, with the torch and numpy of their time."""
    for version in ("0.11.0", "0.13.1", "0.15.3"):
        python = environments.row(f"era-{version}", ERA_ROW.stack, [f"megatron-core=={version}", "setuptools"])
        run.python(session, python, "-m", "tests.checkpoints.published", version)
