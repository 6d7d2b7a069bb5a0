"""Prediction heads without labels, without TransformerEngine, and on two ranks."""

import pytest
import torch

from mcompat.versions import matches
from tests.support import models
from tests.support.builders import predicting_gpt
from tests.support.processes import patched, stock


def without_labels(depth):
    """Logits with and without autograd, the embedding's gradient, and whether a later call with labels trains MTP."""
    models.initialize()
    model, batch = predicting_gpt(depth), models.batch()
    with torch.no_grad():
        inferred = model(**batch)
    logits = model(**batch)
    logits.square().sum().backward()
    gradient = model.embedding.word_embeddings.weight.grad.clone()
    model.zero_grad()
    model(**batch, labels=batch["input_ids"]).sum().backward()
    learns = bool(depth) and model.mtp.layers[0].eh_proj.weight.grad.any().item()
    return (inferred, logits.detach(), gradient), learns


@pytest.mark.core(">=0.12,<0.18")
@pytest.mark.parametrize("depth", [0, 1])
def test_without_labels_a_model_with_prediction_heads_is_the_plain_model(depth):
    results, learns = patched(without_labels, depth)
    torch.testing.assert_close(results, stock(without_labels, None)[0])
    assert learns == bool(depth)


@pytest.mark.parametrize(
    "depth",
    [pytest.param(1, marks=pytest.mark.core(">=0.12,<0.17")), pytest.param(0, marks=pytest.mark.core(">=0.16,<0.17"))],
)
def test_stock_needs_labels(depth):
    with pytest.raises((AssertionError, AttributeError), match=r"labels should not be None|no attribute 'clone'"):
        stock(without_labels, depth)


@pytest.mark.core(">=0.20")
def test_prediction_heads_train_without_transformer_engine():
    with pytest.raises(TypeError, match="when instantiating MultiTokenPredictionLayer"):
        stock(without_labels, 1)
    (inferred, _, _), learns = patched(without_labels, 1)
    torch.testing.assert_close(inferred, stock(without_labels, None)[0][0])
    assert learns


def prediction_gradient(ranks):
    models.initialize(tensor_model_parallel_size=ranks)
    model, batch = predicting_gpt(1), models.batch()
    model(**batch, labels=batch["input_ids"], loss_mask=torch.ones(batch["input_ids"].shape)).mean().backward()
    return model.mtp.layers[0].enorm.weight.grad


@pytest.mark.core(">=0.12,<0.14")
def test_the_prediction_gradient_does_not_depend_on_tensor_parallelism():
    expected = stock(prediction_gradient, 1)
    torch.testing.assert_close(patched(prediction_gradient, 2, ranks=2)[0], expected)
    torch.testing.assert_close(stock(prediction_gradient, 2, ranks=2)[0], expected * (2 if matches("<0.13") else 1))
