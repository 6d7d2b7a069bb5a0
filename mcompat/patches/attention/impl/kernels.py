"""Run attention segments on torch's kernels. Tensors are [tokens, heads, channels]; keys may have fewer heads."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from mcompat.patches.attention.impl import scores
from mcompat.patches.attention.impl.layout import Segments
from mcompat.patches.attention.impl.scores import Rule, repeat_heads
from mcompat.patches.attention.impl.triton_support import has_triton

_GRID_LIMIT = 65535  # the fused kernel puts segments and heads on axes of its CUDA grid


@functools.cache
def _widest_fused_head(device: Any) -> int:
    """How many channels the variable-length kernel can train with on this device; 0 if it cannot run."""
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("torch.nn.attention.varlen") is None:
        return 0
    if not torch.backends.cuda.is_flash_attention_available():
        return 0
    major = torch.cuda.get_device_capability(device)[0]
    return 0 if major < 8 else 256 if major in (9, 10) else 192


@functools.cache
def _is_hopper(device: Any) -> bool:
    return has_triton(device) and torch.cuda.get_device_capability(device)[0] == 9


def attend(query: Any, key: Any, value: Any, segments: Segments, rule: Rule) -> Any:
    channels = value.shape[-1]
    width = max(query.shape[-1], channels)
    width += -width % 8 if query.is_cuda else 0
    if width != channels or width != query.shape[-1]:
        # Kernels of linear memory want one width. Zero channels change no score and give zero outputs.
        padded = [pad(tensor, (0, width - tensor.shape[-1])) for tensor in (query, key, value)]
        return attend(padded[0], padded[1], padded[2], segments, rule)[..., :channels]
    fits = (
        width <= _widest_fused_head(query.device)
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.dtype == key.dtype == value.dtype
        and max(len(segments.query_lengths), query.shape[1]) <= _GRID_LIMIT
    )
    if fits and rule.any_kernel and not rule.dropout and width in (64, 128) and _is_hopper(query.device):
        from mcompat.patches.attention.impl import segment_kernels

        return segment_kernels.attend(query, key, value, segments, rule)
    if fits and rule.sinks is None and rule.softcap is None:
        # The operator beneath `torch.nn.attention.varlen`, whose Python layer has no dropout and changes its
        # arguments with each torch release. A longest query of 1 would select a kernel meant for decoding.
        longest = max(segments.longest_query, 2), max(segments.longest_key, 2)
        bounds = segments.query_bounds, segments.key_bounds
        window = dict(zip(("window_size_left", "window_size_right"), rule.window or (), strict=False))
        return torch.ops.aten._flash_attention_forward.default(
            query, key, value, *bounds, *longest, rule.dropout, rule.causal, False, scale=rule.scale, **window
        )[0]
    is_plain = rule.window is None and rule.sinks is None and rule.softcap is None
    return (_one_by_one if is_plain else _by_scores)(query, key, value, segments, rule)


def _by_scores(query: Any, key: Any, value: Any, segments: Segments, rule: Rule) -> Any:
    keys, values = (tensor[:, None].split(segments.key_lengths) for tensor in (key, value))
    parts = zip(query[:, None].split(segments.query_lengths), keys, values, strict=True)
    return torch.cat([scores.attend(q, k, v, rule, len(k) - len(q)) for q, k, v in parts]).squeeze(1)


def _one_by_one(query: Any, key: Any, value: Any, segments: Segments, rule: Rule) -> Any:
    def split(tensor: Any, lengths: list[int]) -> Any:
        return repeat_heads(tensor, query.shape[1]).transpose(0, 1)[None].split(lengths, 2)

    outputs = []
    keys, values = split(key, segments.key_lengths), split(value, segments.key_lengths)
    for q, k, v in zip(split(query, segments.query_lengths), keys, values, strict=True):
        # SDPA aligns a causal mask with the first key. Blank queries in front cost less memory than a mask would.
        blanks = k.shape[2] - q.shape[2] if rule.causal else 0
        q = pad(q, (0, 0, blanks, 0)) if blanks else q
        output = scaled_dot_product_attention(q, k, v, dropout_p=rule.dropout, is_causal=rule.causal, scale=rule.scale)
        outputs.append(output[0, :, blanks:].transpose(0, 1))
    return torch.cat(outputs)


def attend_masked(query: Any, key: Any, value: Any, hidden: Any, scale: float, dropout: float) -> Any:
    """Attention on [sequence, batch, heads, channels] under Megatron's mask, where True hides a key."""
    # Megatron spreads a query that can see nothing evenly over all keys. So does a zero query that sees them all.
    blind = hidden.all(-1, keepdim=True)
    q, k, v = (repeat_heads(tensor, query.shape[2]).permute(1, 2, 0, 3) for tensor in (query, key, value))
    output = scaled_dot_product_attention(q.masked_fill(blind, 0), k, v, ~hidden | blind, dropout, scale=scale)
    return output.permute(2, 0, 1, 3)
