"""`has` reads the source; these tests run the code. No default patch changes what they observe."""

import functools
import importlib.util

from mcompat.versions import FEATURES, has, matches
from tests.support import models
from tests.support.builders import latent_attention, predicting_gpt
from tests.support.processes import patched


def values_returned(model, methods):
    """How many values each method of a part of the model returned in one forward pass; 0 if there is no such method."""
    counts = dict.fromkeys(methods, 0)

    def counting(name, method, *args, **kwargs):
        result = method(*args, **kwargs)
        counts[name] = len(result)
        return result

    for name, owner in methods.items():
        if hasattr(owner, name):
            setattr(owner, name, functools.partial(counting, name, getattr(owner, name)))
    batch = models.batch()
    model(**batch, labels=batch["input_ids"])
    return counts


def observe():
    from megatron.core.models.gpt import gpt_layer_specs as specs

    models.initialize()
    model = predicting_gpt(1 if matches(">=0.12") else None, gated_linear_unit=True)
    layer = model.decoder.layers[0]
    methods = {
        "_adjust_key_value_for_inference": layer.self_attention,
        "_forward_attention": layer,
        "_preprocess": model,
        "_get_embeddings": model.mtp.layers[0] if matches(">=0.12") else None,
    }
    adjust, attention, preprocess, embeddings = values_returned(model, methods).values()

    mla = latent_attention().get_query_key_value_tensors(model.embedding(models.batch()["input_ids"], None))

    mixture = specs.get_gpt_layer_local_spec(num_experts=2).submodules.mlp
    experts = (mixture.keywords["submodules"] if isinstance(mixture, functools.partial) else mixture.submodules).experts
    return {
        "kv-adjust-returns-block-table": {5: False, 6: True}[adjust],
        "mla-qkv-returns-compressed": {3: False, 5: True}[len(mla)],
        "forward-attention": attention > 0,
        "forward-attention-returns-residual": {0: False, 2: False, 3: True}[attention],
        "preprocess": preprocess > 0,
        "preprocess-returns-padding-mask": {0: False, 5: False, 6: True}[preprocess],
        "mtp-embeddings": embeddings > 0,
        "mtp-embeddings-returns-padding-mask": embeddings >= 5,
        "mtp-embeddings-returns-input-mask": embeddings == 6,
        "experts-spec-is-partial": isinstance(experts, functools.partial),
        "mlp-spec-is-partial": isinstance(specs.get_gpt_layer_local_spec().submodules.mlp, functools.partial),
        "gated-fc1-stride": layer.mlp.linear_fc1.weight.partition_stride == 2,
        "router-replay": importlib.util.find_spec("megatron.core.transformer.moe.router_replay") is not None,
    }


def test_features_agree_with_what_the_code_does():
    # These two show only with flashinfer and TransformerEngine, so their releases were read from the source.
    expected = {
        "preprocess-may-return-cos-sin": matches(">=0.15"),
        "mla-down-projections-replicated": matches(">=0.14"),
    }
    assert {feature: has(feature) for feature in FEATURES} == {**patched(observe), **expected}
