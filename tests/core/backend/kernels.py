"""The Triton attention against the same rule computed score by score. For Triton's interpreter and for a GPU."""

from types import SimpleNamespace

import torch

from mcompat.patches.attention.impl import kernels
from mcompat.patches.attention.impl.layout import Layout, Slot
from mcompat.patches.attention.impl.scores import Rule

RULES = {
    "causal": {},
    "full": {"causal": False},
    "window": {"window": (0.3, 0)},
    "narrow": {"window": (0, 0)},
    "two-sided": {"causal": False, "window": (0.3, 0.2)},
    "sinks and cap": {"sinks": True, "softcap": 2.0, "window": (0.6, 0)},
    "second of two ranks": {"window": (0.3, 0)},
}


def errors(name, lengths, width, dtype, device):
    """The relative error of the output and of each gradient. A window is a share of the longest length."""
    from mcompat.patches.attention.impl import segment_kernels

    group = SimpleNamespace(rank=lambda: 1, size=lambda: 2) if "ranks" in name else None
    sizes = [length + -length % 4 if group else length for length in lengths]
    slots = [Slot(sum(sizes[:index]), length, sizes[index]) for index, length in enumerate(lengths)]
    rule = Rule(True, width**-0.5, 0.0)._replace(**RULES[name])
    rule = rule._replace(window=rule.window and tuple(int(share * max(lengths)) for share in rule.window))
    segments = Layout(slots, group, device).segments(rule.causal)
    queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
    shapes = [(queries, 4, width), (queries, 4, width), (keys, 2, width), (keys, 2, width), *[(4,)] * bool(rule.sinks)]
    torch.manual_seed(0)
    seed, *inputs = (torch.randn(shape, device=device).to(dtype) for shape in shapes)

    def run(attend, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = attend(*leaves[:3], segments, rule._replace(sinks=leaves[3] if rule.sinks else None))
        return output, *torch.autograd.grad(output, leaves, seed.to(dtype))

    pairs = zip(run(segment_kernels.attend, dtype), run(kernels._by_scores, torch.float64), strict=True)
    return [((ours - exact).norm() / exact.norm().clamp(min=1)).item() for ours, exact in pairs]
