"""Upstream bugs with an exact fix."""

import copy

import pytest
import torch

from mcompat.versions import matches
from tests.core.upstream.builders import predicting_gpt
from tests.support import models
from tests.support.processes import patched, stock


def offloaded_steps(interrupt):
    """A bf16 and an fp32 parameter after two steps; with `interrupt`, the second is taken by a new optimizer."""
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    def start():
        params = [torch.nn.Parameter(torch.ones(2, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
        classes = {"cpu_optimizer_cls": torch.optim.AdamW, "gpu_optimizer_cls": torch.optim.AdamW}
        optimizer = HybridDeviceOptimizer(params, **classes, param_update_in_fp32=True, lr=0.1)
        return [optimizer.param_to_inner_param[param] for param in params], optimizer

    def step(optimizer):
        for inner in optimizer.param_to_inner_param.values():
            inner.grad = inner.detach().square()
        for part in optimizer.sub_optimizers:
            part._optimizer_step_post_hooks.clear()  # they copy back to a GPU, and nothing here came from one
            part.step()
        optimizer._sync_sub_optimizers_state_to_hdo()

    _, optimizer = start()
    step(optimizer)
    if interrupt:
        state, (_, optimizer) = copy.deepcopy(optimizer.state_dict()), start()
        optimizer.load_state_dict(state)
    step(optimizer)
    return [inner.tolist() for inner in optimizer.param_to_inner_param.values()]


@pytest.mark.core(">=0.12")
def test_the_offloading_optimizer_resumes_fp32_parameters():
    assert patched(offloaded_steps, interrupt=True) == stock(offloaded_steps, interrupt=False)


@pytest.mark.core(">=0.12,<0.20")
def test_stock_cannot_load_them():
    with pytest.raises(KeyError):
        stock(offloaded_steps, interrupt=True)


@pytest.mark.core(">=0.20,<0.21")
def test_stock_leaves_them_stale():
    assert stock(offloaded_steps, interrupt=True)[1] != stock(offloaded_steps, interrupt=False)[1]


def tokens_counted(tokens):
    """Every token prefers the first two of four experts, and only the first token is padding."""
    models.initialize()
    fields = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_router_topk": 2}
    config = models.config(num_layers=1, num_moe_experts=4, moe_token_dispatcher_type="alltoall", **fields)
    router = models.gpt(config).decoder.layers[0].mlp.router
    router.routing(torch.tensor([4.0, 3, 2, 1]).repeat(tokens, 1, 1), padding_mask=torch.arange(tokens)[:, None] == 0)
    return router.local_tokens_per_expert.tolist()


@pytest.mark.core(">=0.16")
@pytest.mark.parametrize("tokens", [4, 6])
def test_padding_does_not_count_towards_the_expert_bias(tokens):
    assert patched(tokens_counted, tokens) == [tokens - 1, tokens - 1, 0, 0]


@pytest.mark.core(">=0.16,<0.20")
def test_stock_masks_the_wrong_axis():
    assert stock(tokens_counted, 4) == [0, 4, 0, 0]
    with pytest.raises(RuntimeError, match="size of tensor"):
        stock(tokens_counted, 6)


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
