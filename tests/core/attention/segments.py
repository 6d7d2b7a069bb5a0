"""The core attention alone, against a float64 softmax written out, with every context-parallel rank played in turn."""

import types
from itertools import accumulate

import torch

from mcompat.patches.attention.impl import kernels
from mcompat.patches.attention.impl.layout import Layout, Slot
from mcompat.patches.attention.impl.scores import Rule


def error(actual, expected):
    # A one-token sequence's queries and keys have a true gradient of zero.
    floor = 0.2 * expected.numel() ** 0.5
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=floor)).item()


def written_out(query, key, value, slots, causal, scale):
    output = query.new_zeros(*query.shape[:2], value.shape[-1])
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    for start, length, _ in slots:
        span = slice(start, start + length)
        scores = torch.einsum("qhc,khc->hqk", query[span], key[span]) * scale
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        output[span] = torch.einsum("hqk,khc->qhc", scores.softmax(-1), value[span])
    return output


def worst_error(lengths, multiple, ranks, causal, dtype, device, heads=(4, 2), widths=(16, 16)):
    """The largest relative error of the output and the three gradients."""
    torch.manual_seed(0)
    sizes = [length + -length % multiple for length in lengths]
    slots = [Slot(*each) for each in zip(accumulate(sizes, initial=0), lengths, sizes, strict=False)]
    shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1]), (heads[0], widths[1])]
    *inputs, gradient = (torch.randn(sum(sizes), *shape, device=device).to(dtype) for shape in shapes)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = written_out(*exact, slots, causal, 0.2)
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    output = torch.full_like(gradient, torch.nan)
    for rank in range(ranks):
        layout = Layout(slots, types.SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: ranks), device)
        segments = layout.segments(causal)
        rows = slice(None) if ranks == 1 else layout.gathered_rows.argsort()[segments.key_rows]
        mine = kernels.attend(query[layout.rows], key[rows], value[rows], segments, Rule(causal, 0.2, 0.0))
        output[layout.rows] = mine if layout.padding is None else mine.masked_fill(layout.padding, 0)
    actual = (output, *torch.autograd.grad(output, inputs, gradient))
    wanted = (expected, *torch.autograd.grad(expected, exact, gradient.double()))
    return torch.tensor(list(map(error, actual, wanted))).max().item()
