"""Real vLLM and SGLang, fed through both bridges. An engine is slow to start, so one process does all the steps."""

import contextlib
import functools
import types
from unittest import mock

import local_engines
import pytest
import torch

from mcompat.rollout import _engines, check_agreement, sync_weights
from mcompat.selftest.model.drivers import MBridge, MegatronBridge
from tests.bridges import drivers
from tests.support import processes, syncing
from tests.support.syncing import BUCKET, TOKENS, outcome

MODELS = {"tied": ("llama", True), "untied": ("qwen3", False), "experts": ("qwen3_moe", False)}
MODELS["tied experts"] = ("qwen3_moe", True)  # SGLang gives this one a head of its own
run = functools.partial(processes.patched, preload=["mbridge", "megatron.bridge", "vllm.entrypoints.llm"])


def start_engine(kind, path, **options):
    if kind == "vllm":
        return local_engines.vllm(path, torch.float32, 64, **options)
    return local_engines.sglang(path, torch.float32, 56, **options) if torch.distributed.get_rank() == 0 else None


def keeping_the_cache(kind, engine):
    if kind == "vllm":
        return mock.patch.object(engine, "reset_prefix_cache", return_value=True)
    done = types.SimpleNamespace(success=True)
    return mock.patch.object(engine, "flush_cache", return_value=done) if engine else contextlib.nullcontext()


def steps(kind, first, second, tp=1, **options):
    """The engine starts from `second`, gets `first` through mbridge, and `second` again through megatron-bridge."""
    drivers.start(tp=tp)
    engine, results = start_engine(kind, second.path, **options), []
    for driver, checkpoint in ((MBridge(first.path), first), (MegatronBridge(second.path), second)):
        chunks = driver.build()
        result = {"no sync": outcome(check_agreement, chunks, engine, TOKENS)}
        with keeping_the_cache(kind, engine):
            sync_weights(chunks, driver.bridge, engine)
        result["stale cache"] = outcome(check_agreement, chunks, engine, TOKENS)
        result["faults"] = syncing.faults(driver, chunks, engine)
        sync_weights(chunks, syncing.edited(driver, lambda weights: {k: -v for k, v in weights.items()}), engine)
        sync_weights(chunks, driver.bridge, engine, bucket_bytes=BUCKET)
        result["gap"] = check_agreement(chunks, engine, TOKENS)
        if engine:
            scored = _engines.adapt(engine).score(checkpoint.inputs["input_ids"].tolist())
            result["log-probabilities"] = torch.tensor([row.log_probs[:-1] for row in scored])
        results.append(result)
    return results


def assert_right(results, checkpoints):
    for result, checkpoint in zip(results, checkpoints, strict=True):
        print(f"gap {result['gap']:.1e}\n{result['no sync']}\n{result['stale cache']}")
        syncing.assert_disagrees(result["no sync"])
        syncing.assert_disagrees(result["stale cache"])
        syncing.assert_faults_caught(result["faults"])
        assert result["gap"] < 1e-4
        expected = syncing.log_probs(checkpoint.logits, checkpoint.inputs["input_ids"])
        torch.testing.assert_close(result["log-probabilities"], expected, rtol=0, atol=1e-4)


@pytest.fixture
def pair(checkpoint):
    return lambda model: [checkpoint(*MODELS[model], seed=seed, head_dim=32) for seed in range(2)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_on_one_rank(pair, kind, model):
    assert_right(run(steps, kind, *pair(model)), pair(model))


@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [
        ("vllm", "tied", {"tensor_parallel_size": 2}),
        ("vllm", "experts", {"tensor_parallel_size": 2}),
        ("sglang", "untied", {}),
    ],
)
def test_under_tensor_parallelism(pair, kind, model, options):
    first, second = run(steps, kind, *pair(model), tp=2, ranks=2, **options)
    assert_right(first, pair(model))
    assert [result["faults"] for result in first] == [result["faults"] for result in second]


def by_layer(*args):
    with mock.patch("mcompat.rollout._engines.for_vllm._is_repacked", return_value=True):
        return steps("vllm", *args)


@pytest.mark.parametrize("model", ["tied", "experts"])
def test_vllms_layerwise_reloading(pair, model):
    """No kernel here repacks its weights, so the test asks for it."""
    assert_right(run(by_layer, *pair(model)), pair(model))


def test_vllm_in_a_process_of_its_own(pair):
    env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    assert_right(run(steps, "vllm", *pair("tied"), env=env, distributed_executor_backend="uni"), pair("tied"))


def vllms_objections(checkpoint):
    from vllm import SamplingParams

    drivers.start()
    engine, driver = start_engine("vllm", checkpoint.path), MBridge(checkpoint.path)
    sync = functools.partial(outcome, sync_weights, driver.build(), driver.bridge, engine)
    [model], results = engine.apply_model(lambda model: model), {}
    load = model.load_weights
    with mock.patch.object(model, "load_weights", lambda pairs: load(p for p in pairs if p[0] != syncing.NORM)):
        results[f"got no weight:\n  {syncing.NORM}"] = sync()
    with mock.patch.object(engine, "reset_prefix_cache", return_value=False):
        results["could not reset its prefix cache"] = sync()
    with mock.patch.object(engine, "llm_engine", mock.Mock(wraps=engine.llm_engine)) as remote:
        remote.vllm_config = remote._mock_wraps.vllm_config
        del remote.model_executor
        results["VLLM_ALLOW_INSECURE_SERIALIZATION=1"] = sync()
    engine.llm_engine.add_request("waiting", {"prompt_token_ids": [1, 2]}, SamplingParams(detokenize=False))
    return {**results, "unfinished requests": sync()}


def test_what_vllm_reports_is_an_error(pair):
    for expected, message in run(vllms_objections, pair("untied")[0]).items():
        assert expected in message
