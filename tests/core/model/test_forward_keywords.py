import pytest
import torch

import mcompat
from tests.support import models
from tests.support.processes import patched, stock

MASK = torch.arange(models.LENGTH).expand(2, -1) >= 5
BALANCED = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.1}


def gradient(fields=None, **keywords):
    models.initialize()
    model, batch = models.gpt(models.config(**fields or {})), models.batch()
    model(**batch, labels=batch["input_ids"], **keywords).sum().backward()
    return model.embedding.word_embeddings.weight.grad


@pytest.mark.parametrize(
    "keyword",
    [
        pytest.param("loss_mask", marks=pytest.mark.core("<0.12")),
        pytest.param("inference_context", marks=pytest.mark.core("<0.12")),
        pytest.param("padding_mask", marks=pytest.mark.core("<0.16")),
        pytest.param("output_processor", marks=pytest.mark.core("<0.18")),
    ],
)
def test_stock_rejects(keyword):
    with pytest.raises(TypeError, match=keyword):
        stock(gradient, **{keyword: None})


@pytest.mark.parametrize("fields", [{}, {"num_moe_experts": 2}], ids=["dense", "moe"])
def test_masks_change_nothing_without_mtp_or_router_losses(fields):
    # On 0.16 and later this runs Megatron's own keywords, which is the evidence for dropping them earlier.
    unused = dict.fromkeys(("inference_context", "output_processor", "mtp_input_mask", "is_spec_decode"))
    masked = patched(gradient, fields, loss_mask=(~MASK).float(), padding_mask=MASK, **unused)
    assert torch.equal(masked, patched(gradient, fields))


def test_an_empty_padding_mask_changes_nothing():
    torch.testing.assert_close(patched(gradient, BALANCED, padding_mask=MASK & False), patched(gradient, BALANCED))


@pytest.mark.core(">=0.16")
def test_padding_matters_to_the_auxiliary_loss():
    assert not torch.equal(patched(gradient, BALANCED, padding_mask=MASK), patched(gradient, BALANCED))


@pytest.mark.core("<0.16")
def test_padding_that_matters_is_refused():
    with pytest.raises(mcompat.UnsupportedError, match=r"padding_mask.*0\.1\d\.\d.*moe_aux_loss_coeff.*0\.16 or later"):
        patched(gradient, BALANCED, padding_mask=MASK)


@pytest.mark.core("<0.18")
def test_an_output_processor_is_refused():
    with pytest.raises(mcompat.UnsupportedError, match=r"output_processor.*0\.18 or later"):
        patched(gradient, output_processor=print)


def cached_and_full_logits(only_last):
    from megatron.core.inference.contexts import BaseInferenceContext
    from megatron.core.inference.contexts.static_context import StaticInferenceContext

    models.initialize()
    model, batch = models.gpt().eval(), models.batch()
    context = StaticInferenceContext(2, models.LENGTH)
    assert isinstance(context, BaseInferenceContext)
    context.materialize_only_last_token_logits = only_last
    tokens, positions, mask = batch.values()
    keywords = {"inference_context": context, "runtime_gather_output": True}
    with torch.no_grad():
        model(tokens[:, :1], positions[:, :1], None, **keywords)
        context.reset()
        prompt = model(tokens[:, :-1], positions[:, :-1], mask[..., :-1, :-1], **keywords)
        context.sequence_len_offset += models.LENGTH - 1
        return torch.cat([prompt, model(tokens[:, -1:], positions[:, -1:], None, **keywords)], 1), model(**batch)


@pytest.mark.core("<0.17")
@pytest.mark.parametrize(("only_last", "positions"), [(False, models.LENGTH), (True, 2)])
def test_cached_decoding_equals_a_full_forward(only_last, positions):
    cached, full = patched(cached_and_full_logits, only_last)
    torch.testing.assert_close(cached, full[:, -positions:])


@pytest.mark.core("<0.12")
def test_stock_has_no_contexts():
    with pytest.raises(ModuleNotFoundError, match="contexts"):
        stock(cached_and_full_logits, False)


class OwnLayer(torch.nn.Linear):
    def forward(self, input_, weight=None, runtime_gather_output=None):
        return super().forward(input_), None


def own_and_stock_logits():
    models.initialize()
    model = models.gpt()
    expected = model(**models.batch())
    weight, model.output_layer = model.output_layer.weight, OwnLayer(16, models.VOCABULARY, bias=False)
    model.output_layer.weight = weight
    model(**models.batch())
    assert len(model.output_layer._forward_pre_hooks) <= 1
    return model(**models.batch()).detach(), expected.detach()


def test_a_frameworks_own_output_layer_works():
    torch.testing.assert_close(*patched(own_and_stock_logits))


@pytest.mark.core(">=0.20")
def test_stock_breaks_a_frameworks_own_output_layer():
    with pytest.raises((AttributeError, TypeError), match=r"gather_output|output_dtype"):
        stock(own_and_stock_logits)
