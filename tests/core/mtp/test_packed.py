"""Multi-token prediction is given each sequence's next tokens."""

import pytest
import torch

import mcompat
from mcompat.versions import matches
from tests.core.attention import batches
from tests.support import models
from tests.support.builders import predicting_gpt
from tests.support.processes import patched


def shifted(tokens, skip, ranks=1, **keywords):
    """The tokens that the prediction layer embeds."""
    mcompat.apply(skip=skip)
    models.initialize(context_parallel_size=ranks)
    model, seen = predicting_gpt(1, context_parallel_size=ranks), []
    model.embedding.word_embeddings.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    tokens = batches.share(torch.tensor([tokens]))
    model(tokens, tokens, None, labels=tokens, loss_mask=torch.ones(tokens.shape), **keywords)
    return seen[-1][0].tolist()


def on_two_ranks(skip=()):
    return shifted([1, 2, 3, 4, 5, 6, 7, 8], skip, ranks=2)


def padded(skip=(), lengths=(3, 3)):
    return shifted([1, 2, 3, 0, 4, 5, 6, 0], skip, packed_seq_params=batches.params(lengths, (4, 4)))


@pytest.mark.core(">=0.12,<0.15")
def test_under_context_parallelism():
    right = [[2, 3, 8, 0], [4, 5, 6, 7]]
    assert (patched(on_two_ranks, "local-attention-mtp", ranks=2) == right) == matches(">=0.14")
    assert patched(on_two_ranks, ranks=2) == right


@pytest.mark.core(">=0.12")
def test_with_padding_between_sequences():
    right = [2, 3, 0, 0, 5, 6, 0, 0]
    assert patched(padded) == patched(padded, lengths=(4, 4)) == right
    if matches(">=0.16"):
        assert (patched(padded, "local-attention-mtp") == right) == matches(">=0.20")
