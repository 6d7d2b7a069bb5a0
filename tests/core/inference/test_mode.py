"""Decode loops that are written by hand, and training between generations."""

import pytest
import torch

from tests.support import generation, models
from tests.support.examples import example
from tests.support.processes import patched, stock

FLAG = "materialize_only_last_token_logits"


@example("decode-outside-engine", "config", True, core=">=0.18")
def prefill(place, value):
    from megatron.core.inference.contexts import StaticInferenceContext

    models.initialize()
    model, context = models.gpt().eval(), StaticInferenceContext(2, 16)
    setattr(context.config if place == "config" else context, FLAG, value)
    with torch.no_grad():
        return model(**models.batch(), inference_context=context, runtime_gather_output=True), model(**models.batch())


@pytest.mark.core(">=0.18")
def test_the_setting_is_ignored_as_published():
    assert stock(prefill, "config", True)[0].shape[1] == models.LENGTH


@pytest.mark.parametrize("place", ["context", "config"])
@pytest.mark.parametrize("last_only", [True, False])
def test_the_setting_chooses_the_positions(place, last_only):
    logits, whole = patched(prefill, place, last_only)
    torch.testing.assert_close(logits, whole[:, -1:] if last_only else whole)


def gradients(model):
    batch = models.batch()
    model.zero_grad()
    model.train()(**batch, labels=batch["input_ids"]).mean().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@example("train-after-generate", core=">=0.18")
@generation.clearing_the_mode()
def alternate(**fields):
    """Each of the three results from before and after the other two."""
    models.initialize()
    model = models.gpt(models.config(**fields))

    def scores():
        with torch.no_grad():
            return model.eval()(**models.batch())

    before = gradients(model), scores()
    engine = generation.static_engine(model, "new", legacy=True)
    first = generation.generate(engine)
    after = gradients(model), scores()
    second = generation.generate(engine)
    return (*before, first, before[1]), (*after, second, scores())


@pytest.mark.core(">=0.18")
def test_training_fails_after_generating_as_published():
    with pytest.raises(AssertionError, match="Inference must always gather"):
        patched(alternate_without_the_patch)


def alternate_without_the_patch():
    import mcompat

    mcompat.apply(skip="train-after-generate")
    alternate()


@pytest.mark.parametrize(
    "fields",
    [
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {
            "num_moe_experts": 2,
            "moe_router_topk": 2,
            "moe_aux_loss_coeff": 0.1,
            "moe_token_dispatcher_type": "alltoall",
        },
    ],
    ids=["recompute", "experts"],
)
def test_generating_and_training_do_not_disturb_each_other(fields):
    torch.testing.assert_close(*patched(alternate, **fields), rtol=0, atol=0)
