"""Fields of the Hugging Face config that the bridges do not read."""

import contextlib
import json

import pytest
import torch
import transformers

import mcompat
from mcompat.versions import matches
from tests.bridges.checkpoints import LENGTH, LLAMA3
from tests.bridges.drivers import (
    BRIDGE,
    Driver,
    assert_round_trip,
    distance,
    forward,
    logits,
    round_trip,
    run,
    run_without,
    start,
    with_warnings,
)
from tests.bridges.test_saving import sharded
from tests.bridges.tiers import EACH_BRIDGE, NEWEST

pytestmark = EACH_BRIDGE

ROUTERS = [("qwen3_moe", {"norm_topk_prob": False})]
if BRIDGE == "mbridge":
    ROUTERS.append(("mixtral", {"num_local_experts": 4}))


@pytest.mark.parametrize(("family", "config"), ROUTERS)
def test_router_normalization(checkpoint, family, config):
    saved = checkpoint(family, **config)
    if not matches(">=0.6", "megatron-bridge"):
        assert distance(saved, run_without(f"{BRIDGE}-router-normalization", logits, saved)) > 0.1
    assert distance(saved, run(logits, saved)) < 1e-4


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 2.0}
WINDOW = {"sliding_window": 4, "max_window_layers": 1, "use_sliding_window": True}
IS_FIVE = int(transformers.__version__[0]) >= 5  # which then keeps the two apart
HAS_YARN = HAS_WINDOWS_BY_LAYER = matches(">=0.15")
WINDOWED = (
    ("mixtral", {"num_local_experts": 4}) if BRIDGE == "mbridge" else ("qwen2", {**WINDOW, "max_window_layers": 0})
)


def rope(scaling, **more):
    return {"rope_scaling": json.dumps({**scaling, **more})}


def case(field, family, config, is_carried=True, marks=NEWEST):
    return pytest.param(
        field, family, config, is_carried, marks=marks, id=f"{family}-{'-'.join(map(str, config.values()))}"
    )


CASES = [
    case("rope_scaling", "llama", rope(LINEAR), marks=()),
    case("rope_scaling", "qwen3", rope(LINEAR)),
    case("rope_scaling", "qwen2", rope({"type": "linear", "factor": 2.0})),
    case("rope_scaling", "qwen2", rope(LLAMA3)),
    case("rope_scaling", "llama", rope(LLAMA3, original_max_position_embeddings=32), False),
    case("rope_scaling", "qwen3", rope(YARN), HAS_YARN, ()),
    case("rope_scaling", "llama", rope({"type": "yarn", "factor": 4.0}), HAS_YARN),
    case(
        "rope_scaling",
        "qwen2",
        rope(YARN, attention_factor=0.7, truncate=False, beta_fast=2.0, beta_slow=0.1),
        HAS_YARN,
    ),
    case("rope_scaling", "qwen2", rope(YARN, mscale=0.7, mscale_all_dim=1.3), HAS_YARN),
    case("rope_scaling", "qwen2", rope(YARN, mscale=0.7), HAS_YARN),
    case("rope_scaling", "llama", rope({"rope_type": "dynamic", "factor": 2.0})),
    case(
        "rope_scaling", "llama", {**rope({"rope_type": "dynamic", "factor": 2.0}), "max_position_embeddings": 15}, False
    ),
    case("sliding_window", "qwen2", WINDOW, HAS_WINDOWS_BY_LAYER, ()),
    case("sliding_window", "qwen3", {**WINDOW, "sliding_window": LENGTH}),
    case("sliding_window", "qwen2", {**WINDOW, "use_sliding_window": False}),
    *(case("sliding_window", WINDOWED[0], {**WINDOWED[1], "sliding_window": size}) for size in (1, LENGTH - 1)),
    case("hidden_act", "llama", {"hidden_act": "gelu"}, marks=()),
    *(case("hidden_act", "qwen3_moe", {"hidden_act": name}) for name in ("gelu_new", "relu", "swish", "mish")),
    case("mlp_only_layers", "qwen3_moe", {"decoder_sparse_step": 2}, marks=()),
    case("head_dim", "mixtral" if BRIDGE == "mbridge" else "llama", {"head_dim": None}, marks=()),
]


def allowing(field, checkpoint):
    mcompat.allow_config_mismatch(field)
    return logits(checkpoint)


@pytest.mark.parametrize(("field", "family", "config", "is_carried"), CASES)
def test_a_value_is_carried_over_or_refused(checkpoint, field, family, config, is_carried):
    saved = checkpoint(family, **config)
    if is_carried:
        assert_round_trip(saved, run(round_trip, saved, ranks=1))
    else:
        with pytest.raises(mcompat.UnsupportedError, match=rf"allow_config_mismatch\('{field}'\)"):
            run(logits, saved)
        assert distance(saved, run(allowing, field, saved)) > 1e-3


def test_without_the_patch_the_value_is_dropped(checkpoint):
    saved = checkpoint("qwen3", **rope(LINEAR))
    assert distance(saved, run_without(f"{BRIDGE}-ignored-config", logits, saved)) > 0.1
    apart, messages = run(with_warnings, saved)
    assert apart < 1e-4
    assert any("would not follow the config's rope_scaling" in message for message in messages)


def packed_logits(checkpoint):
    from megatron.core.packed_seq_params import PackedSeqParams

    start()
    bounds = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32)
    packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=LENGTH, max_seqlen_kv=LENGTH)
    inputs = {"input_ids": checkpoint.inputs["input_ids"].view(1, -1), "packed_seq_params": packing}
    return forward(Driver(checkpoint.path).build(), inputs).view(2, LENGTH, -1)


@pytest.mark.parametrize("size", [4, LENGTH])
def test_a_window_in_a_packed_batch(checkpoint, size):
    saved = checkpoint(WINDOWED[0], **{**WINDOWED[1], "sliding_window": size})
    assert distance(saved, run(packed_logits, saved)) < 1e-4


def test_a_setting_of_the_users_wins(checkpoint):
    saved = checkpoint("llama", hidden_act="gelu")
    output = run(logits, saved, activation_func=torch.nn.functional.silu)
    assert distance(checkpoint("llama"), output) < 1e-4


def test_a_tied_head_that_differs_from_the_embedding(checkpoint, tmp_path):
    saved = checkpoint("llama", True)
    source = sharded(saved, tmp_path / "source", {"lm_head.weight": saved.weights["model.embed_tokens.weight"] + 1})
    with pytest.raises(mcompat.UnsupportedError, match="tie_word_embeddings") if IS_FIVE else contextlib.nullcontext():
        assert distance(saved, run(logits, saved._replace(path=source))) < 1e-4
