import functools

import pytest

import mcompat
from tests.support import models
from tests.support.processes import fresh


def output_projection(*skip):
    mcompat.apply(skip=["torch-backend", *skip])  # which leaves no mocks
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MLATransformerConfig

    models.initialize()
    config = MLATransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=4, v_head_dim=8)
    model = models.gpt(config, get_gpt_layer_local_spec(multi_latent_attention=True))
    projection = model.decoder.layers[0].self_attention.linear_proj
    return type(projection).__name__, tuple(projection.weight.shape)


@pytest.mark.core(">=0.16,<0.17")
def test_latent_attention_builds_only_with_the_patch():
    run = functools.partial(fresh, env={"MCOMPAT_DEVICE": "cpu"}, distributed=True)
    with pytest.raises(TypeError, match="isinstance"):
        run(output_projection, "mla-without-te")
    assert run(output_projection) == ("RowParallelLinear", (16, 32))
