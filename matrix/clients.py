"""Published frameworks, installed from their wheels and not edited, on each megatron-core release."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nox

from matrix import checkouts, environments, run
from matrix.core import each_core
from mcompat.versions.table import CORE_RELEASES

# What the frameworks import, apart from torch and transformers.
_LIGHT = [
    *("cloudpickle", "codetiming", "datasets", "dill", "hydra-core", "importlib-metadata", "orjson", "pandas"),
    *("pillow", "pydantic", "pyvers<0.2", "ray", "cachetools"),
]
_SWIFT = ["dacite", "json-repair", "modelscope", "binpacking", "addict", "aiohttp", "requests", "fastapi", "uvicorn"]
_BESIDE = {
    "verl==0.4.1": ["setuptools<81"],  # it imports pkg_resources
    "llamafactory==0.9.5": [
        "trl==0.24.0",
        "datasets==4.0.0",
        "tyro==0.8.14",
        "docstring-parser",
        "shtab",
        "dill==0.3.8",
    ],
}
# These declare torch, so they go in without their dependencies.
_OVER_TORCH = ["accelerate==1.12.0", "mbridge==0.15.1", "peft==0.18.1", "tensordict==0.9.1", "torchdata==0.11.0"]


def _wheels(name: str, python: str, wheels: list[str]) -> Path:
    return environments.layer(name, python, ["--no-deps", *wheels])


def folder_of(wheel: str, core: str) -> Path:
    """A folder that holds one framework or bridge, for the Python of `core`."""
    wheels = [wheel, *_BESIDE.get(wheel, ())]
    return environments.site_packages(_wheels(wheel.replace("==", "-"), environments.stack_of(core).python, wheels))


def environment(core: str, transformers: str = "4.57.6") -> Path:
    """One core with the frameworks' dependencies, but no framework."""
    stack = environments.stack_of(core)
    requirements = [f"transformers=={transformers}", f"numpy=={stack.numpy}.*", *_LIGHT]
    layers = [
        environments.layer(f"clients-{transformers}", stack.python, requirements),
        _wheels("clients-over-torch", stack.python, _OVER_TORCH),
    ]
    layers.append(environments.layer("plots", stack.python, ["tensorboard", "matplotlib", "six", "pylatexenc"]))
    if transformers != "4.57.6":  # for ms-swift and verl 0.9
        layers.append(environments.layer("swift", stack.python, _SWIFT))
    if stack.python == "3.11":  # verl 0.5 imports triton, which torch's CPU build does not bring
        layers.append(_wheels("triton", stack.python, ["triton==3.7.1"]))
    return environments.row(f"clients-{core}-{transformers}", stack, [f"megatron-core=={core}"], layers)


def _announce(session: nox.Session, folders: dict[str, str]) -> None:
    session.env.update(MCOMPAT_TEST_CLIENTS=json.dumps(folders), HF_HUB_OFFLINE="1")


def _run(session: nox.Session, core: str, transformers: str, wheels: list[str], *paths: str) -> None:
    """Each wheel gets a folder of its own, so that one interpreter can fork a child for each release."""
    _announce(session, {wheel: str(folder_of(wheel, core)) for wheel in wheels})
    run.pytest(session, environment(core, transformers), *paths)


def _each_core_but_ci_on(*chosen: str) -> Callable[[Any], Any]:
    return nox.parametrize("version", run.tiers(CORE_RELEASES, in_ci=chosen))


@nox.session
@_each_core_but_ci_on("0.11.0")
def verl(session: nox.Session, version: str) -> None:
    """verl 0.5.0 and 0.7.1 train an actor and a critic."""
    _run(session, version, "4.57.6", ["verl==0.5.0", "verl==0.7.1"], "tests/clients/verl")


@nox.session(tags=["full"])
@each_core
def verl_others(session: nox.Session, version: str) -> None:
    """The same with verl 0.4.1 and 0.6.1."""
    _run(session, version, "4.57.6", ["verl==0.4.1", "verl==0.6.1"], "tests/clients/verl")


@nox.session
@_each_core_but_ci_on("0.21.0")
def verl_engine(session: nox.Session, version: str) -> None:
    """The same with verl 0.9.1, which needs transformers 5 and a bridge."""
    _run(session, version, "5.8.1", ["verl==0.9.1"], "tests/clients/verl")


@nox.session(tags=["full"])
@nox.parametrize("version", CORE_RELEASES[5:], ids=CORE_RELEASES[5:])
def swift(session: nox.Session, version: str) -> None:
    """mcore-bridge's own patches, before and after ours."""
    _run(session, version, "5.8.1", ["mcore-bridge==1.6.5"], "tests/clients/swift")


@nox.session
@each_core
def roll(session: nox.Session, version: str) -> None:
    """ROLL's `McaTrainer` on the local layer spec, from the checkout that ROLL_CHECKOUT names."""
    _announce(session, {"ROLL==checkout": str(checkouts.package_root(session, "ROLL"))})
    run.pytest(session, environment(version), "tests/clients/roll")


@nox.session
@each_core
def mindspeed(session: nox.Session, version: str) -> None:
    """The tests of other patchers, with the patch manager of the checkout that MINDSPEED_CHECKOUT names."""
    checkouts.package_root(session, "MindSpeed")
    run.pytest(session, environments.core(version), "tests/core/clients/test_other_patchers.py")
