"""Each framework trains, saves, resumes on another core and exports, through its own command."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nox

from matrix import checkouts, clients, environments, run
from matrix.pairs import PAIRS, Pair, Site
from matrix.pairs_table import record_of


def _megatron_lm(session: nox.Session, revision: str, python: Path) -> Path:
    """With the wheel's dataset library, so that `make` finds nothing to compile."""
    folder = checkouts.megatron_lm(session, revision)
    for library in environments.site_packages(python).glob("megatron/core/datasets/helpers_cpp*.so"):
        shutil.copy(library, folder / "megatron" / "core" / "datasets")
    return folder


def _build(session: nox.Session, site: Site) -> dict[str, Any]:
    python = clients.environment(site.core, site.transformers)
    path = {wheel.partition("==")[0]: clients.folder_of(wheel, site.core) for wheel in site.wheels}
    path.update({name: checkouts.package_root(session, name) for name in site.checkouts})
    if site.megatron_lm:
        path["Megatron-LM"] = _megatron_lm(session, site.megatron_lm, python)
    if site.scripts:
        path["Megatron-LM"] = checkouts.megatron_lm(session, site.scripts, folders=())
    return {"python": str(python), "core": site.core, "path": {name: str(folder) for name, folder in path.items()}}


def _run(session: nox.Session, pair: Pair, test: str) -> None:
    record = record_of(pair)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.unlink(missing_ok=True)
    sites = [_build(session, site) for site in (pair.first, pair.second)]
    given = {"framework": pair.framework, "job": pair.job, "sites": sites, "record": str(record)}
    session.env["MCOMPAT_TEST_PAIR"] = json.dumps(
        {**given, "settings": {"MCOMPAT_DEVICE": "cpu", "MCOMPAT_STRICT": "1"}}
    )
    files = (f"tests/clients/commands/test_{name}.py" for name in ("doctor", test))
    run.pytest(session, Path(sites[0]["python"]), *files)


def _pairs(session: str, in_ci: str = "") -> Callable[[Any], Any]:
    """A session without a pair in CI needs a checkout, and so is not in `nox -s full` either."""
    pairs = [pair for pair in PAIRS if pair.session == session]
    ids = [pair.id for pair in pairs]
    if not in_ci:
        return nox.parametrize("pair", pairs, ids=ids)
    assert in_ci in ids
    return nox.parametrize("pair", run.tiers(ids, [in_ci], pairs))


@nox.session
@_pairs("verl_sft", in_ci="0.7.1-mbridge-0.17.1-to-0.18.2")
def verl_sft(session: nox.Session, pair: Pair) -> None:
    """verl's `sft_trainer`, with each bridge."""
    _run(session, pair, "verl")


@nox.session
@_pairs("swift_sft", in_ci="4.6.0-LoRA-packed-0.21.0-to-0.16.1")
def swift_sft(session: nox.Session, pair: Pair) -> None:
    """ms-swift's `megatron sft`."""
    _run(session, pair, "swift")


@nox.session
@_pairs("bridge_loop", in_ci="pretrain-0.18.2-0.5.1-to-0.19.2-0.5.1")
def bridge_loop(session: nox.Session, pair: Pair) -> None:
    """megatron-bridge's `pretrain` and `finetune`."""
    _run(session, pair, "megatron_bridge")


@nox.session
@_pairs("llamafactory")
def llamafactory(session: nox.Session, pair: Pair) -> None:
    """`llamafactory-cli train`, with the mcore_adapter of the checkout that ROLL_CHECKOUT names."""
    _run(session, pair, "llamafactory")


@nox.session
@_pairs("megatron_lm")
def megatron_lm(session: nox.Session, pair: Pair) -> None:
    """`pretrain_gpt.py`, from the tags of the clone that MEGATRON_LM_CHECKOUT names."""
    _run(session, pair, "megatron_lm")


@nox.session
@_pairs("slime")
def slime(session: nox.Session, pair: Pair) -> None:
    """slime's `train.py` on recorded rollouts, from the checkout that SLIME_CHECKOUT names."""
    _run(session, pair, "slime")
