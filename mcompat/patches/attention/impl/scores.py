"""Attention under any rule, for what the variable-length kernel does not take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention


class Rule(NamedTuple):
    """How scores become weights."""

    causal: bool
    scale: float
    dropout: float
    window: tuple[int, int] | None = None  # keys seen before and after a query's own; -1 is no limit
    sinks: Any = None  # for each head, the logit of a key that has no value
    softcap: float | None = None
    any_kernel: bool = False  # the local attention keeps to torch's, so that its results keep their last digits


def repeat_heads(tensor: Any, heads: int) -> Any:
    """SDPA's own `enable_gqa` falls back to a kernel of quadratic memory on several devices."""
    return tensor if tensor.shape[-2] == heads else tensor.repeat_interleave(heads // tensor.shape[-2], -2)


def _out_of_reach(queries: int, keys: int, rule: Rule, offset: int, device: Any) -> Any:
    left, right = rule.window or (-1, -1)
    ahead = torch.arange(keys, device=device) - torch.arange(offset, offset + queries, device=device)[:, None]
    return (ahead < -(keys if left < 0 else left)) | (ahead > (0 if rule.causal else keys if right < 0 else right))


def attend(query: Any, key: Any, value: Any, rule: Rule, offset: int, hidden: Any = None, bias: Any = None) -> Any:
    """On [sequence, batch, heads, channels]. The first query's own key is `offset`; True in `hidden` hides a key."""
    q, k, v = (repeat_heads(tensor, query.shape[2]).permute(1, 2, 0, 3) for tensor in (query, key, value))
    blind = None
    if rule.window or (rule.causal and offset < len(key) - 1):
        beyond = _out_of_reach(len(query), len(key), rule, offset, query.device)
        hidden = beyond if hidden is None else hidden | beyond
    if hidden is not None:  # a query that sees nothing gives zeros, not NaN
        blind = hidden.all(-1, keepdim=True)
        hidden = hidden & ~blind
    if rule.sinks is None and rule.softcap is None and bias is None:
        output = scaled_dot_product_attention(
            q, k, v, None if hidden is None else ~hidden, rule.dropout, scale=rule.scale
        )
    else:
        output = dropout(_weights(q, k, rule, hidden, bias), rule.dropout).to(v.dtype) @ v
    return (output if blind is None else output.masked_fill(blind, 0)).permute(2, 0, 1, 3)


def _weights(query: Any, key: Any, rule: Rule, hidden: Any, bias: Any) -> Any:
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    if rule.sinks is None:
        return scores.softmax(-1)
    sinks = rule.sinks.to(wide)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
