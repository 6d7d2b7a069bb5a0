"""When the backend is on, and what it leaves as it was."""

import importlib.util
import json
import sys

import pytest
import torch

import mcompat
from mcompat._api import backend_in_use
from tests.core.attention import batches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import fresh, patched, stock


@example("torch-backend")
@example("te-spec-needs-backend")
def logits_of_the_spec():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    models.initialize()
    return models.gpt(spec=get_gpt_layer_with_transformer_engine_spec())(**models.batch())


def sightings():
    from megatron.core.extensions import transformer_engine
    from megatron.core.models.gpt import gpt_layer_specs

    logits_of_the_spec()
    with pytest.raises(ImportError):
        importlib.import_module("transformer_engine")
    found = sys.modules.get("transformer_engine"), importlib.util.find_spec("transformer_engine")
    return [*found, *(getattr(module, "HAVE_TE", False) for module in (transformer_engine, gpt_layer_specs))]


def test_nobody_is_told_that_te_is_installed():
    assert patched(sightings) == [None, None, False, False]


def local_model():
    models.initialize()
    model = models.gpt()
    return list(model.state_dict()), model(**models.batch()).detach()


def test_the_local_spec_keeps_its_names_and_numbers():
    (names, logits), (stock_names, stock_logits) = patched(local_model), stock(local_model)
    assert names == stock_names
    assert torch.equal(logits, stock_logits)


def without_the_setting():
    mcompat.apply(only=["cpu-device", "without-triton", "te-spec-needs-backend"])
    with pytest.raises(mcompat.UnsupportedError, match=r"pip install .*transformer-engine.*MCOMPAT_BACKEND=torch"):
        logits_of_the_spec()
    return backend_in_use()


def after_megatrons_import():
    mcompat.apply(only=["cpu-device", "without-triton"])
    importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    mcompat.apply(strict=True)
    return backend_in_use(), logits_of_the_spec().detach()


@pytest.mark.ci("0.11", "0.21")
def test_with_no_backend_the_error_names_both_remedies():
    assert fresh(without_the_setting, distributed=True) is None


@pytest.mark.ci("0.12", "0.16", "0.20")
def test_the_backend_can_come_after_megatrons_import():
    name, logits = fresh(after_megatrons_import, distributed=True)
    assert name == "torch"
    assert torch.equal(logits, patched(logits_of_the_spec))


def refusals():
    from megatron.core.extensions.transformer_engine import TEDelayedScaling

    models.initialize()
    asked = {
        "fp8": "hybrid",
        "fp4": "e2m1",
        "tp_comm_overlap": True,
        "delay_wgrad_compute": True,
    }
    for name, value in asked.items():
        config = models.config()
        setattr(config, name, value)
        with pytest.raises(mcompat.UnsupportedError, match=f"{name}={value!r}"):
            models.gpt(config, batches.te_spec())
    with pytest.raises(mcompat.UnsupportedError, match="DelayedScaling"):
        TEDelayedScaling(models.config(), None)


def test_what_is_not_implemented_is_refused_by_name():
    patched(refusals)


def adapted():
    """As LoRA libraries do: find a layer by its class, wrap it in a subclass, and take the norm's output."""
    from megatron.core.extensions import transformer_engine as te

    class Doubled(te.TERowParallelLinear):
        def forward(self, x):
            output, bias = super().forward(x)
            return 2 * output, bias

    models.initialize()
    spec = batches.te_spec()
    spec.submodules.self_attention.submodules.linear_proj = Doubled
    attention = models.gpt(spec=spec).decoder.layers[0].self_attention
    qkv, projection, hidden = attention.linear_qkv, attention.linear_proj, torch.randn(3, 1, 16)
    assert isinstance(qkv, te.TELayerNormColumnParallelLinear) and not isinstance(qkv, te.TELinear)
    assert isinstance(projection, te.TELinear) and isinstance(attention.core_attention, te.TEDotProductAttention)
    torch.testing.assert_close(projection(hidden)[0], 2 * hidden @ projection.weight.T)
    qkv.return_layernorm_output = True
    (output, normed), _ = qkv(hidden)
    expected = torch.nn.functional.layer_norm(hidden, (16,), qkv.layer_norm_weight, qkv.layer_norm_bias)
    torch.testing.assert_close((output, normed), (expected @ qkv.weight.T, expected))


def test_the_classes_can_be_subclassed_and_adapted():
    patched(adapted)


def heterogeneous():
    from megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs import get_gpt_heterogeneous_layer_spec
    from megatron.core.transformer.heterogeneous.heterogeneous_config import HeterogeneousTransformerConfig

    models.initialize()
    linear = {"no_op": False, "replace_with_linear": True}
    block = {"attention": {**linear, "n_heads_in_group": None}, "ffn": {**linear, "ffn_mult": None}}
    text = json.dumps({"block_configs": [block] * 2})
    config = models.config(HeterogeneousTransformerConfig, heterogeneous_layers_config_encoded_json=text)
    return list(models.gpt(config, get_gpt_heterogeneous_layer_spec(config, use_te=True)).state_dict())


@pytest.mark.core(">=0.12")
def test_the_heterogeneous_spec_has_its_fused_replacements():
    assert "decoder.layers.0.self_attention.layer_norm_weight" in patched(heterogeneous)


def selftest_start():
    from mcompat.selftest import layers

    return layers.choose("auto"), layers.describe()["backend"]


def test_the_selftest_names_the_backend_and_follows_the_setting():
    assert patched(selftest_start) == ("local", "torch")
    assert patched(selftest_start, env={"MCOMPAT_BACKEND": "torch"}) == ("te", "torch")
