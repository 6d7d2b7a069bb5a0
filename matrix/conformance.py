"""Megatron's own unit tests, each release's run on others. They come from the clone in MEGATRON_LM_CHECKOUT."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

from matrix import checkouts, environments

# The release whose tests run, and the releases they run on.
_PAIRS = {"0.13.1": ("0.16.1", "0.21.0"), "0.16.1": ("0.12.3", "0.14.0", "0.21.0")}
_TARGET = 0.85


def _passing(folder: Path, core: str, patched: bool, chosen: Sequence[str] | None = None) -> set[str]:
    tools = environments.layer("conformance", environments.stack_of(core).python, ["--no-deps", "mock", "pytest-mock"])
    path = (folder, environments.ROOT, environments.site_packages(tools))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), "TORCHDYNAMO_DISABLE": "1"}
    env.update(MCOMPAT_DEVICE="cpu", MCOMPAT_DISABLE="" if patched else "all", GLOO_SOCKET_IFNAME="lo")
    outcomes, choice = folder / f"{core}-{patched}.jsonl", folder / "chosen.json"
    choice.write_text(json.dumps(chosen))
    command = [environments.core(core), "-m", "matrix.upstream_tests", outcomes, choice]
    subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in outcomes.read_text().splitlines()]
    return {test for test, _ in lines} - {test for test, error in lines if error}


@nox.session
def conformance(session: nox.Session) -> None:
    """Count how many of one release's unit tests pass on another, without the patches and with them."""
    checkout = checkouts.named(session, "Megatron-LM")
    total = passed = 0
    lost: list[str] = []
    for own, others in _PAIRS.items():
        with tempfile.TemporaryDirectory() as name:
            archive = ["git", "-C", checkout, "archive", f"core_v{own}", "tests/__init__.py", "tests/unit_tests"]
            subprocess.run(["tar", "x", "-C", name], input=subprocess.check_output(archive), check=True)
            tests = sorted(_passing(Path(name), own, patched=False))
            # Unpatched, a test of FP8 passes without TransformerEngine because the option is ignored.
            lost += sorted(test for test in {*tests} - _passing(Path(name), own, True, tests) if "fp8" not in test)
            for other in others:
                without, with_ = (len(_passing(Path(name), other, patched, tests)) for patched in (False, True))
                print(f"{own} on {other}: of {len(tests)} tests, {without} pass unpatched and {with_} patched")
                total, passed = total + len(tests), passed + with_
    print(f"{passed} of {total} pass with the patches")
    if lost:
        session.error(f"the patches break these tests on their own release: {', '.join(lost)}")
    if passed < _TARGET * total:
        session.error(f"fewer than {_TARGET:.0%} pass")
