"""A framework's own layer, attention or MLP, written for one release, gives Megatron's own logits on every other."""

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.core.attention import batches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


def written_for_the_oldest():
    """Signatures with what 0.11 hands over, and nothing else."""
    from megatron.core.transformer.attention import SelfAttention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.transformer_layer import TransformerLayer

    def forward_of(base):
        def forward(
            self,
            hidden_states,
            attention_mask=None,
            context=None,
            context_mask=None,
            inference_params=None,
            rotary_pos_emb=None,
            rotary_pos_cos=None,
            rotary_pos_sin=None,
            attention_bias=None,
            packed_seq_params=None,
            sequence_len_offset=None,
        ):
            return base.forward(self, hidden_states, attention_mask=attention_mask, rotary_pos_emb=rotary_pos_emb)

        return forward

    class Layer(TransformerLayer):
        def __init__(self, config, submodules, layer_number=1):
            super().__init__(config, submodules, layer_number)

        forward = forward_of(TransformerLayer)

    class Attention(SelfAttention):
        def __init__(self, config, submodules, layer_number, attn_mask_type, cp_comm_type=None):
            super().__init__(config, submodules, layer_number, attn_mask_type)

        forward = forward_of(SelfAttention)

    class Core(DotProductAttention):
        def __init__(self, config, layer_number, attn_mask_type, attention_type, cp_comm_type, softmax_scale):
            super().__init__(config, layer_number, attn_mask_type, attention_type)

    class Dense(MLP):
        def __init__(self, config, submodules, is_expert=False, input_size=None, ffn_hidden_size=None):
            super().__init__(config, submodules)

        def forward(self, hidden_states):
            return super().forward(hidden_states)

    return {"layer": Layer, "attention": Attention, "core": Core, "mlp": Dense}


def written_for_the_newest():
    """Each hands its base everything that 0.21 would."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    groups = ProcessGroupCollection.use_mpu_process_groups()
    bases = {part: own.__base__ for part, own in written_for_the_oldest().items()}
    common = {"name": "decoder.layers.0", "is_mtp_layer": False}
    extras = {
        "layer": ({**common, "pp_layer_offset": None}, {"rotary_pos_cos_sin": None, "padding_mask": None}),
        "attention": ({**common, "pp_layer_offset": None}, {"rotary_pos_cos_sin": None}),
        "mlp": ({**common, "pg_collection": groups, "tp_group": groups.tp}, {"padding_mask": None}),
    }

    def subclass(base, built_with, called_with):
        class Own(base):
            def __init__(self, **kwargs):
                super().__init__(**{**kwargs, **built_with})

            def forward(self, hidden_states, **kwargs):
                return super().forward(hidden_states=hidden_states, **{**kwargs, **called_with})

        return Own

    return {part: subclass(bases[part], *keywords) for part, keywords in extras.items()}


@example("layer-keywords", written_for_the_newest, "layer")
@example("own-layer-keywords", written_for_the_oldest, "mlp")
def logits(classes=None, part=None, **keywords):
    spec = batches.local_spec()
    if part == "core":
        spec.submodules.self_attention.submodules.core_attention = classes()[part]
    elif part:
        places = {"layer": spec, "attention": spec.submodules.self_attention, "mlp": spec.submodules.mlp}
        places[part].module = classes()[part]
    return models.gpt(spec=spec)(**models.batch(), **keywords).detach()


def each_part(classes):
    models.initialize()
    return logits(), {part: logits(classes, part) for part in classes()}


@pytest.mark.parametrize("classes", [written_for_the_oldest, written_for_the_newest])
def test_own_classes_give_megatrons_logits(classes):
    expected, results = patched(each_part, classes)
    assert [part for part, result in results.items() if not torch.equal(result, expected)] == []


@pytest.mark.core(">=0.12")
def test_unpatched_they_are_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument"):
        stock(each_part, written_for_the_oldest)


def with_what_would_matter():
    models.initialize()
    mask, spec = torch.ones(2, models.LENGTH, dtype=torch.bool), batches.local_spec(num_experts=2)
    assert torch.equal(logits(written_for_the_oldest, "layer", padding_mask=mask), logits())
    spec.module = written_for_the_oldest()["layer"]
    model = models.gpt(models.config(num_moe_experts=2, moe_aux_loss_coeff=0.1), spec)
    with pytest.raises(UnsupportedError, match="padding_mask"):
        model(**models.batch(), padding_mask=mask)
    if matches("<0.15"):
        with pytest.raises(UnsupportedError, match=r"rotary_pos_cos_sin.*0\.15"):
            models.gpt().decoder.layers[0](torch.ones(8, 2, 16), rotary_pos_cos_sin=torch.ones(8, 4))


def test_a_keyword_that_would_matter_is_refused():
    patched(with_what_would_matter)
