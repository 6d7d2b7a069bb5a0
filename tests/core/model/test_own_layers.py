"""Layers as frameworks write and call them."""

import pytest
import torch

from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


def layer_and_input():
    models.initialize()
    torch.manual_seed(0)
    model = models.gpt().eval()
    return model.decoder.layers[0], torch.randn(4, 2, model.config.hidden_size)


@example("layer-keywords", core=">=0.21")
def by_name_and_by_position():
    layer, states = layer_and_input()
    return layer(hidden_states=states, attention_mask=None)[0].detach(), layer(states, attention_mask=None)[0].detach()


def attention_by_name_and_by_position():
    layer, states = layer_and_input()
    attend = layer._forward_attention
    return attend(hidden_states=states, attention_mask=None)[0].detach(), attend(states, None)[0].detach()


def test_hidden_states_can_be_passed_by_name():
    assert torch.equal(*patched(by_name_and_by_position))


@pytest.mark.core(">=0.20")
def test_so_it_can_to_the_half_that_a_subclass_calls():
    assert torch.equal(*patched(attention_by_name_and_by_position))


@example("own-layer-constructor")
def own_and_megatrons():
    """The subclass has only the attributes of 0.19's layer, and skips Megatron's constructor."""
    from megatron.core.transformer.transformer_layer import TransformerLayer

    theirs, states = layer_and_input()

    class Own(TransformerLayer):
        def __init__(self):
            super(TransformerLayer, self).__init__(config=theirs.config, vp_stage=None)
            for name, value in (*theirs.named_children(), *vars(theirs).items()):
                if not name.startswith(("_", "mhc_")):
                    setattr(self, name, value)

    return [layer.eval()(states, attention_mask=None)[0].detach() for layer in (Own(), theirs)]


@pytest.mark.core(">=0.20")
def test_a_layer_with_its_own_constructor_gives_megatrons_result():
    assert torch.equal(*patched(own_and_megatrons))
    with pytest.raises((AttributeError, TypeError), match=r"returns_residual|submodules"):
        stock(own_and_megatrons)
