"""Variable-length attention in Triton, for Hopper, whose matrix units torch's variable-length kernel does not use.

It also has sinks and a cap on the scores, and is deterministic. Tensors are dense [tokens, heads, channels]. A program
owns a block of one segment's queries or keys, and walks over the blocks of the other side that it can see: first those
cut by the window, then the whole ones, which need no mask, and then those cut by the diagonal or by the segment's end.
Scores are kept to base 2.
"""

# Triton reads annotations as objects, so this file cannot postpone them.
import math
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version

from mcompat.patches.attention.impl.layout import Segments
from mcompat.patches.attention.impl.scores import Rule

if Version(triton.__version__) >= Version("3.6"):
    from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
else:
    create_ragged_descriptor = load_ragged = None

_UNLIMITED = 1 << 29
_LOG2E = tl.constexpr(math.log2(math.e))
_VARYING = ["tokens", "left", "right", "heads", "groups"]  # an unpacked batch's rows count as heads
# For each kernel: rows owned, rows in a step, warps and pipeline stages. Tuned on an H200.
TILES = {"forward": (64, 64, 4, 3), "queries": (128, 64, 8, 3), "keys": (64, 64, 4, 2)}


@triton.jit
def _segment(bounds):  # type: ignore[no-untyped-def]
    start = tl.load(bounds + tl.program_id(2))
    return start.to(tl.int64), tl.load(bounds + tl.program_id(2) + 1) - start


@triton.jit
def _part(index: tl.constexpr, first, before, after, length, own: tl.constexpr, step: tl.constexpr):  # type: ignore[no-untyped-def]
    """One of the three stretches that `own` rows see, the first of which faces position `first`."""
    last = first + own - 1
    end = tl.maximum(tl.minimum(last + after + 1, length), 0)
    whole = tl.minimum((tl.maximum(last - before, 0) + step - 1) // step * step, end)
    cut = tl.maximum(tl.maximum(tl.minimum(first + after + 1, length), 0) // step * step, whole)
    if index == 0:
        start, end = tl.maximum(first - before, 0) // step * step, whole
    elif index == 1:
        start, end = whole, cut
    else:
        start = cut
    return start, end


@triton.jit
def _rows(head, row, length, heads, width: tl.constexpr, masked: tl.constexpr):  # type: ignore[no-untyped-def]
    cells = head + row.to(tl.int64)[:, None] * (heads * width) + tl.arange(0, width)[None, :]
    return tl.load(cells, (row < length)[:, None], 0.0) if masked else tl.load(cells)


@triton.jit
def _walked(  # type: ignore[no-untyped-def]
    blocks, tensor, start, length, head, heads, at, step: tl.constexpr, width: tl.constexpr, masked: tl.constexpr
):
    """A step's rows of a segment. The card's copy engine needs no registers, and also reads zeros past the end."""
    if blocks is None:
        rows = _rows(tensor + (start * heads + head) * width, at + tl.arange(0, step), length, heads, width, masked)
    else:
        rows = load_ragged(blocks, start.to(tl.int32), length, [at, head * width])
    return rows


@triton.jit
def _store(head, row, length, heads, width: tl.constexpr, values):  # type: ignore[no-untyped-def]
    cells = head + row.to(tl.int64)[:, None] * (heads * width) + tl.arange(0, width)[None, :]
    tl.store(cells, values.to(head.dtype.element_ty), (row < length)[:, None])


@triton.jit
def _scores(own, other, facing, column, before, after, length, scale, cap: tl.constexpr, masked: tl.constexpr):  # type: ignore[no-untyped-def]
    """The scores, and the slope of the cap at each."""
    scores, slope = tl.dot(own, tl.trans(other)), 1.0
    if cap > 0:
        squashed = 2 / (1 + tl.exp(scores * (-2 * scale / cap))) - 1
        scores, slope = squashed * (cap * _LOG2E), 1 - squashed * squashed
    else:
        scores *= scale * _LOG2E
    if masked:
        ahead = column[None, :] - facing[:, None]
        scores = tl.where((ahead >= -before) & (ahead <= after) & (column < length)[None, :], scores, float("-inf"))
    return scores, slope


@triton.jit(do_not_specialize=_VARYING)
def _forward(  # type: ignore[no-untyped-def]
    query, key, value, output, totals, sinks, key_blocks, value_blocks, query_bounds, key_bounds, tokens, left, right,
    scale, heads, groups, width: tl.constexpr, cap: tl.constexpr, windowed: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    q_start, queries = _segment(query_bounds)
    k_start, keys = _segment(key_bounds)
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * own, tl.program_id(1)  # the longest walks go first
    if first < queries:
        here, group = (q_start * heads + head) * width, head // (heads // groups)
        row, shift = first + tl.arange(0, own), keys - queries
        q = _rows(query + here, row, queries, heads, width, True)
        top, total = tl.zeros([own], tl.float32) - 1e30, tl.zeros([own], tl.float32)
        if sinks is not None:
            top, total = total + tl.load(sinks + head) * _LOG2E, total + 1
        mixed = tl.zeros([own, width], tl.float32)
        for part in tl.static_range(0 if windowed else 1, 3):
            start, end = _part(part, first + shift, left, right, keys, own, step)
            for at in range(start, end, step):
                column = at + tl.arange(0, step)
                k = _walked(key_blocks, key, k_start, keys, group, groups, at, step, width, part != 1)
                scores, _ = _scores(q, k, row + shift, column, left, right, keys, scale, cap, part != 1)
                higher = tl.maximum(top, tl.max(scores, 1))
                weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
                top, total = higher, total * shrink + tl.sum(weights, 1)
                v = _walked(value_blocks, value, k_start, keys, group, groups, at, step, width, part != 1)
                mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
        _store(output + here, row, queries, heads, width, mixed / total[:, None])
        tl.store(totals + head.to(tl.int64) * tokens + q_start + row, top + tl.log2(total), row < queries)


@triton.jit(do_not_specialize=_VARYING)
def _queries(  # type: ignore[no-untyped-def]
    query, key, value, output, d_output, totals, means, d_query, query_bounds, key_bounds, tokens, left, right, scale,
    heads, groups, width: tl.constexpr, cap: tl.constexpr, windowed: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: for each query, the mean of its weights' gradients under those weights."""
    q_start, queries = _segment(query_bounds)
    k_start, keys = _segment(key_bounds)
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * own, tl.program_id(1)
    if first < queries:
        here, there = (q_start * heads + head) * width, (k_start * groups + head // (heads // groups)) * width
        row, shift = first + tl.arange(0, own), keys - queries
        q, g = (
            _rows(query + here, row, queries, heads, width, True),
            _rows(d_output + here, row, queries, heads, width, True),
        )
        mean = tl.sum(g.to(tl.float32) * _rows(output + here, row, queries, heads, width, True).to(tl.float32), 1)
        entry = head.to(tl.int64) * tokens + q_start + row
        tl.store(means + entry, mean, row < queries)
        total, d_q = tl.load(totals + entry, row < queries, 0.0), tl.zeros([own, width], tl.float32)
        for part in tl.static_range(0 if windowed else 1, 3):
            start, end = _part(part, first + shift, left, right, keys, own, step)
            for at in range(start, end, step):
                column = at + tl.arange(0, step)
                k = _rows(key + there, column, keys, groups, width, part != 1)
                v = _rows(value + there, column, keys, groups, width, part != 1)
                scores, slope = _scores(q, k, row + shift, column, left, right, keys, scale, cap, part != 1)
                d_scores = tl.exp2(scores - total[:, None]) * (tl.dot(g, tl.trans(v)) - mean[:, None]) * slope
                d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
        _store(d_query + here, row, queries, heads, width, d_q * scale)


@triton.jit(do_not_specialize=_VARYING)
def _keys(  # type: ignore[no-untyped-def]
    query, key, value, d_output, totals, means, d_key, d_value, query_blocks, gradient_blocks, query_bounds, key_bounds,
    tokens, left, right, scale, heads, groups, width: tl.constexpr, cap: tl.constexpr, windowed: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    q_start, queries = _segment(query_bounds)
    k_start, keys = _segment(key_bounds)
    first, group = tl.program_id(0) * own, tl.program_id(1)
    if first < keys:
        here, row, shift = (k_start * groups + group) * width, first + tl.arange(0, own), queries - keys
        k, v = _rows(key + here, row, keys, groups, width, True), _rows(value + here, row, keys, groups, width, True)
        d_k, d_v = tl.zeros([own, width], tl.float32), tl.zeros([own, width], tl.float32)
        for member in range(heads // groups):
            head = group * (heads // groups) + member
            entries = head.to(tl.int64) * tokens + q_start
            for part in tl.static_range(3):
                start, end = _part(part, first + shift, right, left, queries, own, step)
                for at in range(start, end, step):
                    column = at + tl.arange(0, step)
                    q = _walked(query_blocks, query, q_start, queries, head, heads, at, step, width, part != 1)
                    g = _walked(gradient_blocks, d_output, q_start, queries, head, heads, at, step, width, part != 1)
                    total = tl.load(totals + entries + column, column < queries, 0.0)
                    mean = tl.load(means + entries + column, column < queries, 0.0)
                    scores, slope = _scores(k, q, row + shift, column, right, left, queries, scale, cap, part != 1)
                    weights = tl.exp2(scores - total[None, :])
                    d_v = tl.dot(weights.to(g.dtype), g, d_v)
                    d_scores = weights * (tl.dot(v, tl.trans(g)) - mean[None, :]) * slope
                    d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
        _store(d_key + here, row, keys, groups, width, d_k * scale)
        _store(d_value + here, row, keys, groups, width, d_v)


def _blocks(name: str, *tensors: Any) -> list[Any]:
    """What tells the copy engine of the tensors that a kernel walks over, or None for each."""
    fit = all(tensor.device.type == "cuda" and len(tensor) and not tensor.data_ptr() % 16 for tensor in tensors)
    if not fit or create_ragged_descriptor is None:
        return [None] * len(tensors)
    return [create_ragged_descriptor(tensor.flatten(1), [TILES[name][1], tensor.shape[2]]) for tensor in tensors]


def _launch(name: str, segments: Segments, rule: Rule, query: Any, key: Any, *others: Any) -> None:
    (tokens, heads, width), groups = query.shape, key.shape[1]
    left, right = (_UNLIMITED if reach < 0 else min(reach, _UNLIMITED) for reach in rule.window or (-1, -1))
    own, step, warps, stages = TILES[name]
    longest, owners = (segments.longest_key, groups) if name == "keys" else (segments.longest_query, heads)
    kernel = {"forward": _forward, "queries": _queries, "keys": _keys}[name]
    kernel[-(-longest // own), owners, len(segments.query_lengths)](
        query, key, *others, segments.query_bounds, segments.key_bounds, tokens, left, 0 if rule.causal else right,
        float(rule.scale), heads, groups, width, float(rule.softcap or 0), left < _UNLIMITED, own, step,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, sinks: Any, segments: Segments, rule: Rule) -> Any:
        output, totals = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch("forward", segments, rule, query, key, value, output, totals, sinks, *_blocks("forward", key, value))
        ctx.save_for_backward(query, key, value, sinks, output, totals)
        ctx.plan = segments, rule
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        *inputs, sinks, output, totals = ctx.saved_tensors
        d_query, d_key, d_value, means = map(torch.empty_like, (*inputs, totals))
        gradient = gradient.contiguous()
        _launch("queries", *ctx.plan, *inputs, output, gradient, totals, means, d_query)
        _launch(
            "keys", *ctx.plan, *inputs, gradient, totals, means, d_key, d_value, *_blocks("keys", inputs[0], gradient)
        )
        d_sinks = None if sinks is None else -((sinks[:, None] * _LOG2E.value - totals).exp2() * means).sum(1)
        return d_query, d_key, d_value, d_sinks, None, None


def attend(query: Any, key: Any, value: Any, segments: Segments, rule: Rule) -> Any:
    sinks = None if rule.sinks is None else rule.sinks.float().contiguous()
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), sinks, segments, rule)
