"""mcompat.rollout with a transformers model as the engine. tests/rollout has vLLM and SGLang."""

import types

import pytest
import torch
import transformers

import mcompat
from mcompat.rollout import check_agreement, sync_weights
from tests.bridges import checkpoints
from tests.bridges.drivers import BRIDGE, Driver, run, start
from tests.bridges.tiers import NEWEST, TWO_OF_EACH
from tests.support import syncing
from tests.support.syncing import BUCKET, TOKENS, outcome

pytestmark = TWO_OF_EACH
SLOW = pytest.mark.slow
PADDED = {"tp": 2, "fields": {"should_pad_vocab": True}}


def load(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path)


def synced(old, new, on_every_rank=True, fields=None, **layout):
    """The check before and after a sync, and the engine's logits."""
    start(**layout)
    driver = Driver(new.path, **(fields or {}))
    chunks = [chunk.train() for chunk in driver.build()]
    engine = load(old) if on_every_rank or torch.distributed.get_rank() == 1 else None
    tokens = [row[torch.distributed.get_rank() :] or row for row in TOKENS]  # each rank has its own
    before = outcome(check_agreement, chunks, engine, tokens)
    sync_weights(chunks, driver.bridge, engine, bucket_bytes=BUCKET)
    gap = check_agreement(chunks, engine, tokens)
    assert all(module.training for chunk in chunks for module in chunk.modules())
    return before, gap, engine and engine(**new.inputs).logits.detach()


@pytest.mark.parametrize(
    ("family", "config", "ranks", "layout"),
    [
        ("qwen3", {"tied": True}, 1, {}),
        ("qwen3_moe", {}, 1, {}),
        pytest.param("llama", {}, 1, {}, marks=SLOW),
        *(
            [
                pytest.param(
                    "qwen3", {"vocab_size": 101}, 2, PADDED, marks=[SLOW, pytest.mark.core(">=0.19")], id="padded"
                )
            ]
            if BRIDGE == "megatron-bridge"
            else [pytest.param("mixtral", {"num_local_experts": 4}, 1, {}, marks=SLOW, id="renamed")]
        ),
        pytest.param("qwen3", {}, 2, {}, marks=SLOW, id="data"),
        pytest.param("qwen3", {}, 2, {"tp": 2, "on_every_rank": False}, marks=NEWEST, id="tensor"),
        pytest.param("qwen3", {"tied": True}, 2, {"pp": 2}, marks=SLOW, id="pipeline"),
        pytest.param("qwen3", {"num_hidden_layers": 4}, 2, {"pp": 2, "vp": 2}, marks=SLOW, id="virtual"),
        pytest.param("qwen3", {}, 2, {"cp": 2, "fields": {"context_parallel_size": 2}}, marks=SLOW, id="context"),
        pytest.param("qwen3_moe", {}, 2, {"ep": 2}, marks=SLOW, id="expert"),
        pytest.param("qwen3_moe", {}, 4, {"tp": 2, "ep": 2, "etp": 1, "pp": 2}, marks=SLOW, id="mixed"),
    ],
)
def test_the_engine_gets_the_models_weights(checkpoint, family, config, ranks, layout):
    old, new = checkpoint(family, seed=1, **config), checkpoint(family, **config)
    results = run(synced, old, new, ranks=ranks, **layout)
    for before, gap, _ in results:
        syncing.assert_disagrees(before)
        assert gap == results[0][1] < 1e-4
    torch.testing.assert_close(results[-1][2], new.logits)


def with_faults(checkpoint):
    start()
    driver = Driver(checkpoint.path)
    engine = load(checkpoint) if torch.distributed.get_rank() == 1 else None
    return syncing.faults(driver, driver.build(), engine)


def test_a_fault_is_an_error_on_ranks_without_an_engine_too(checkpoint):
    first, second = run(with_faults, checkpoint("qwen3"), ranks=2)
    syncing.assert_faults_caught(first)
    assert first == second


def between(source, target, hook=None, **options):
    start()
    driver, engine = Driver(source.path), load(target)
    chunks = driver.build(hook)
    result = outcome(sync_weights, chunks, driver.bridge, engine, **options)
    return result, outcome(check_agreement, chunks, engine, TOKENS), engine(**source.inputs).logits.detach()


@SLOW
@pytest.mark.parametrize(
    ("tied", "message"), [(True, "got no weight:\n  lm_head.weight"), (False, "lm_head.weight: the engine ties it")]
)
def test_tied_on_one_side_only(checkpoint, tied, message):
    assert message in run(between, checkpoint("qwen3", tied=tied), checkpoint("qwen3", tied=not tied))[0]


@SLOW
def test_a_value_head_is_left_out(checkpoint):
    new = checkpoint("qwen3", tied=True)
    result, check, logits = run(between, new, checkpoint("qwen3", tied=True, seed=1), mcompat.attach_value_head)
    assert result is None
    assert "is it a critic" in check
    torch.testing.assert_close(logits, new.logits)


@SLOW
def test_skip_leaves_weights_out_on_both_sides(checkpoint):
    two, three = checkpoint("qwen3"), checkpoint("qwen3", num_hidden_layers=3)
    for pair in ((two, three), (three, two)):
        assert "model.layers.2.mlp.up_proj.weight" in run(between, *pair)[0]
        assert run(between, *pair, skip=["model.layers.2.*"])[0] is None


def transposed_experts(config):
    start()
    source, engine = (transformers.Qwen3VLMoeForConditionalGeneration(config) for _ in range(2))
    weights = source.state_dict()
    published = {name: w.mT if ".experts." in name else w for name, w in weights.items()}
    sync_weights(source, types.SimpleNamespace(export_weights=lambda _: published.items()), engine)
    return engine.state_dict(), weights


@SLOW
def test_qwen3_vls_experts_in_either_orientation():
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    text = {**checkpoints._TEXT, **checkpoints._MOE, "rope_scaling": rope, "pad_token_id": 0}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=checkpoints._VISION)
    torch.testing.assert_close(*run(transposed_experts, config), rtol=0, atol=0)


def after_a_step(checkpoint):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    start()
    driver, engine = Driver(checkpoint.path), load(checkpoint)
    [model] = driver.build()
    overlap = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(**overlap), model)
    settings = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, overlap_param_gather=True)
    optimizer, tokens, gaps = get_megatron_optimizer(settings, [ddp]), checkpoint.inputs["input_ids"], []
    for _ in range(2):
        ddp.zero_grad_buffer()
        ddp(tokens, torch.arange(tokens.shape[1])[None], None, labels=tokens).mean().backward()
        finalize_model_grads([ddp])
        optimizer.step()
        sync_weights(ddp, driver.bridge, engine)
        gaps.append(check_agreement(ddp, engine, TOKENS))
    return gaps, (engine(tokens).logits - checkpoint.logits).abs().max().item()


@SLOW
def test_parameters_whose_gathering_was_put_off(checkpoint):
    for gaps, change in run(after_a_step, checkpoint("qwen3"), ranks=2):
        assert max(gaps) < 1e-4 < 0.1 < change


def bad_calls(checkpoint):
    start()
    driver, engine = Driver(checkpoint.path), load(checkpoint)
    chunks, bridge = driver.build(), driver.bridge
    older_vllm = type("LLM", (), {"__module__": "vllm.entrypoints.llm"})()
    older_sglang = type("Engine", (), {"__module__": "sglang", "update_weights_from_tensor": lambda _, tensors: None})()
    results = {
        "must be a vllm.LLM": outcome(sync_weights, chunks, bridge, types.SimpleNamespace()),
        "has no LLM.apply_model": outcome(sync_weights, chunks, bridge, older_vllm),
        "has no Engine.update_weights_from_tensor(": outcome(sync_weights, chunks, bridge, older_sglang),
        "cannot generate": outcome(sync_weights, chunks, bridge, engine.model),
        "None on every rank": outcome(sync_weights, chunks, bridge, None),
        "bridge must come from": outcome(sync_weights, chunks, engine, bridge),
        "expected a Megatron model": outcome(sync_weights, bridge, chunks, engine),
        "bucket_bytes must be": outcome(sync_weights, chunks, bridge, engine, bucket_bytes=0),
        "skip must be a list": outcome(sync_weights, chunks, bridge, engine, skip="lm_head.weight"),
        "not [1, 2]": outcome(check_agreement, chunks, engine, [1, 2]),
        "not [[]]": outcome(check_agreement, chunks, engine, [[]]),
        "not ['text']": outcome(check_agreement, chunks, engine, ["text"]),
        "from 0 to 127, not -100": outcome(check_agreement, chunks, engine, [[-100, 2]]),
        "tolerance must be": outcome(check_agreement, chunks, engine, TOKENS, tolerance=float("nan")),
    }
    engine.lm_head.weight.data[0, 0] = float("nan")
    results["up to inf"] = outcome(check_agreement, chunks, engine, torch.tensor([[1, 2]]), tolerance=100)
    results["offloaded"] = outcome(sync_weights, chunks, bridge, engine.to("meta"))
    return results


def test_bad_input_names_its_cause(checkpoint):
    for expected, message in run(bad_calls, checkpoint("qwen3")).items():
        assert expected in message
