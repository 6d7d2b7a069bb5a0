"""Multi-latent attention, against the same model run one by one through Megatron's own unfused attention."""

import torch

from mcompat.versions import matches
from tests.checkpoints import architectures
from tests.core.attention import batches
from tests.support import models, training
from tests.support.processes import patched


def on_one_rank():
    models.initialize()
    expected = batches.one_by_one(batches.build("latent"))
    batches.assert_same([batches.packed(batches.build("latent"), multiple=4)], expected)
    # This runs the rope again in the backward pass. From 0.17 it also compiles a C++ extension, for a minute.
    if matches(">=0.12,<0.17"):
        model = batches.build("latent", recompute_granularity="selective", recompute_modules=["mla_up_proj"])
        batches.assert_same([batches.packed(model, multiple=4)], expected)
    return expected, batches.unpacked(batches.build("latent"))


def on_two_context_ranks():
    models.initialize(context_parallel_size=2)
    unpacked = batches.unpacked(batches.build("latent", context_parallel_size=2))
    return batches.packed(batches.build("latent", context_parallel_size=2), multiple=4), unpacked


def test_latent_attention_packed_and_under_context_parallelism():
    one_by_one, one_rank = patched(on_one_rank)
    packed, unpacked = zip(*patched(on_two_context_ranks, ranks=2), strict=True)
    batches.assert_same(unpacked, one_rank)
    batches.assert_same(packed, one_by_one)


def under_tensor_parallelism(ranks):
    models.initialize(tensor_model_parallel_size=ranks)
    fields = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall", "sequence_parallel": ranks > 1}
    model = architectures.deepseek(fields, tied=False, te=False)
    with torch.no_grad():
        losses = training.next_token_losses(model, models.batch())
    training.next_token_losses(model, models.batch()).sum().backward()
    return losses, model.embedding.word_embeddings.weight.grad


def test_under_tensor_parallelism_the_losses_and_gradients_are_one_ranks():
    losses, gradient = patched(under_tensor_parallelism, 1)
    split_losses, parts = zip(*patched(under_tensor_parallelism, 2, ranks=2), strict=True)
    torch.testing.assert_close(split_losses[0], losses)
    assert (torch.cat(parts) - gradient).norm() < 1e-5 * gradient.norm()
