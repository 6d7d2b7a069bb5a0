"""Build, load and export through the installed bridge's documented API, and nothing else."""

import functools
import warnings

import torch

import mcompat
from mcompat.selftest.model.drivers import DRIVERS, forward
from mcompat.versions import installed
from tests.support import models, processes

BRIDGE = "mbridge" if installed("mbridge") else "megatron-bridge"

run = functools.partial(processes.patched, preload=[BRIDGE.replace("-", ".")])


def _without(patch_id, function, *args, **kwargs):
    mcompat.apply(skip=patch_id)
    return function(*args, **kwargs)


def run_without(patch_id, function, *args, **kwargs):
    """As published, a bridge gets nowhere without TransformerEngine, so a symptom is shown with one patch off."""
    return run(_without, patch_id, function, *args, **kwargs)


def start(tp=1, pp=1, vp=None, ep=1, etp=None, cp=1):
    models.initialize(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        context_parallel_size=cp,
    )


Driver = DRIVERS[BRIDGE]


def export(driver, chunks):
    return [(name, weight.detach().clone()) for name, weight in driver.stream(chunks)]


def round_trip(checkpoint, hook=None, **layout):
    start(**layout)
    driver = Driver(checkpoint.path)
    chunks = driver.build(hook)
    return forward(chunks, checkpoint.inputs), export(driver, chunks)


def assert_exported(exported, weights):
    assert {name for name, _ in exported} == set(weights)
    for name, weight in exported:
        assert torch.equal(weight, weights[name]), name


def assert_round_trip(checkpoint, results):
    """`results` has each rank's logits and export."""
    torch.testing.assert_close(results[-1][0], checkpoint.logits, rtol=0, atol=1e-4)
    for _, exported in results:
        assert_exported(exported, checkpoint.weights)


def error_of(function, *args, **kwargs):
    """The error on this rank, returned so that a test can compare the ranks' errors."""
    try:
        function(*args, **kwargs)
    except mcompat.MCompatError as error:
        return f"{type(error).__name__}: {error}"
    return None


def logits(checkpoint, **fields):
    start()
    return forward(Driver(checkpoint.path, **fields).build(), checkpoint.inputs)


def distance(checkpoint, output):
    return (output - checkpoint.logits).abs().max().item()


def as_list(chunks):
    """mbridge hands its callbacks one chunk, and megatron-bridge hands its hooks a list."""
    return chunks if isinstance(chunks, list) else [chunks]


def with_warnings(checkpoint):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return distance(checkpoint, logits(checkpoint)), [str(warning.message) for warning in caught]
