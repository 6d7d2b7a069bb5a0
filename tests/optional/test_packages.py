"""Runs in the rows of matrix/optional.py: no triton, and real wheels of the other packages to put on the path."""

import importlib.util
import json
import os
import sys

import pytest

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models, training
from tests.support.async_saving import WEIGHT, save_and_load
from tests.support.processes import fresh, patched

PACKAGES = json.loads(os.environ["OPTIONAL_PACKAGES"])


def start(*packages, disable=None):
    sys.path += [PACKAGES[package] for package in packages]
    os.environ.update(MCOMPAT_DEVICE="cpu", MCOMPAT_STRICT="1", **({"MCOMPAT_DISABLE": disable} if disable else {}))
    importlib.import_module("mcompat.auto")


def import_core(*packages, disable):
    start(*packages, disable=disable)
    importlib.import_module("megatron.core")


@pytest.mark.core(">=0.18")
def test_stock_needs_triton():
    with pytest.raises(ModuleNotFoundError, match="triton"):
        fresh(import_core, disable="without-triton")


def train_without_triton():
    from megatron.core.transformer.moe import paged_stash

    assert importlib.util.find_spec("triton") is None
    assert not any(vars(m).get("HAVE_TRITON") for name, m in list(sys.modules.items()) if name.startswith("megatron."))
    kernel = next(value for name, value in vars(paged_stash).items() if name.endswith("copy_kernel"))
    with pytest.raises(UnsupportedError, match=r"copy_kernel.*needs triton"):
        kernel[(1,)]
    models.initialize()
    ddp, optimizer = training.wrap(models.gpt(models.config(num_moe_experts=2, moe_router_topk=2)))
    return [training.step(ddp, optimizer, seed) for seed in range(2)]


@pytest.mark.core(">=0.18")
def test_a_mixture_of_experts_trains_without_triton():
    # The losses of the same program on unpatched 0.21 with triton installed.
    assert patched(train_without_triton) == pytest.approx([3.659303, 3.564845], abs=1e-5)


@pytest.mark.core(">=0.17,<0.20")
@pytest.mark.parametrize(
    ("package", "error"),
    [("resiliency-0.5", AssertionError), pytest.param("resiliency-0.4", AttributeError, marks=pytest.mark.slow)],
)
def test_stock_fails_beside_an_old_resiliency_ext(package, error):
    with pytest.raises(error, match=r"Minimum required|__version__"):
        fresh(import_core, package, disable="without-resiliency-ext")


def save_beside(package, folder):
    start(package)
    loaded = save_and_load(folder, async_sharded_save=True)
    from megatron.core.dist_checkpointing.strategies.base import async_calls

    return loaded, type(async_calls).__module__.partition(".")[0]


@pytest.mark.core(">=0.17,<0.20")
@pytest.mark.parametrize("package", ["resiliency-0.5", pytest.param("resiliency-0.4", marks=pytest.mark.slow)])
def test_an_old_resiliency_ext_counts_as_absent(package, tmp_path):
    assert fresh(save_beside, package, tmp_path, distributed=True) == (WEIGHT, "megatron")


@pytest.mark.slow
def test_the_queue_of_a_recent_resiliency_ext(tmp_path):
    package = "resiliency-0.7" if matches(">=0.21") else "resiliency-0.6"
    assert fresh(save_beside, package, tmp_path, distributed=True) == (WEIGHT, "nvidia_resiliency_ext")


def hook_mode(choice, disable=None):
    start("memory-saver", disable=disable)
    from torch_memory_saver import torch_memory_saver as saver

    if choice == "attribute":
        saver.hook_mode = "preload"
    elif choice == "environment":
        os.environ["LD_PRELOAD"] = "torch_memory_saver_hook_mode_preload.abi3.so"
    importlib.import_module("megatron.core.inference.contexts.dynamic_context")
    mode = saver._impl_ctor_kwargs.get("hook_mode", "preload")
    saver.hook_mode = "later"
    assert saver._impl_ctor_kwargs["hook_mode"] == "later"
    return mode


@pytest.mark.core(">=0.21")
def test_the_memory_saver_keeps_the_chosen_mode():
    assert fresh(hook_mode, "attribute", disable="memory-saver-mode") == "torch"
    assert fresh(hook_mode, "attribute") == "preload"


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "mode"), [("environment", "preload"), (None, "torch")])
def test_other_ways_to_choose_a_mode(choice, mode):
    assert fresh(hook_mode, choice) == mode
