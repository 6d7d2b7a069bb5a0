"""TransformerEngine's core attention, on the kernels of the packed local attention.

Unlike Megatron's own, it reads a mask only if its mask type is a padding or an arbitrary one.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from mcompat.errors import UsageError
from mcompat.patches.attention.impl import boundaries, scores
from mcompat.patches.attention.impl.attention import attend_layout, whole_sequence
from mcompat.patches.backend.impl import base

# The other fields of `PackedSeqParams` are hints to TransformerEngine's kernels, or Megatron has acted on them.
_PACKING = (
    *("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"),
    *("max_seqlen_q", "max_seqlen_kv"),
)


class DotProductAttention(base.TransformerEngineModule):
    mcompat_packs = True

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: Any,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Any = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        softcap: float | None = None,
        return_max_logit: bool = False,
    ) -> None:
        base.refuse_set({"qk_clip or log_max_attention_logit": return_max_logit})
        super().__init__(tp_group, tp_size)
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        widths: Any = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = widths
        self.softmax_scale = widths[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.attention_dropout, self.softcap, self.softmax_type = attention_dropout, softcap, softmax_type
        self.qkv_format, self.attn_mask_type, self.attention_type = qkv_format, attn_mask_type, attention_type
        self.window_size, self.layer_number = window_size, layer_number or 1
        self.get_rng_state_tracker = None if sequence_parallel else get_rng_state_tracker
        DotProductAttention.set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.softmax_offset = None
        if softmax_type == "learnable":
            self.softmax_offset = base.parameter(num_attention_heads // self.tp_size, device=None, dtype=None)
            torch.nn.init.zeros_(self.softmax_offset)
        elif softmax_type not in ("vanilla", "off-by-one"):
            base.not_implemented(f"softmax_type={softmax_type!r}")

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type
        self.__dict__.pop("mcompat_cp_group", None)
        if cp_group is not None:  # keys are gathered in one step, so a hierarchy stands for the global group
            self.mcompat_cp_group = None if isinstance(cp_group, list) else cp_group

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")  # sharded checkpoints leave it out
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(
        self,
        query_layer: Any,
        key_layer: Any,
        value_layer: Any,
        attention_mask: Any = None,
        *,
        qkv_format: str | None = None,
        attn_mask_type: str | None = None,
        window_size: Any = None,
        core_attention_bias: Any = None,
        **others: Any,
    ) -> Any:
        query, key, value = base.in_autocast(query_layer, key_layer, value_layer)
        form, mask_type = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        rule = self._rule(query, mask_type, window_size or self.window_size)
        tracker = self.get_rng_state_tracker if rule.dropout else None
        with tracker().fork() if tracker else nullcontext():
            if form == "thd":
                if core_attention_bias is not None:
                    base.not_implemented("attention_bias with packed sequences")
                return self._packed(query, key, value, rule, {name: others.get(name) for name in _PACKING})
            if form == "bshd":
                query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
            output = self._unpacked(query, key, value, rule, mask_type, attention_mask, core_attention_bias)
            return output.transpose(0, 1).contiguous() if form == "bshd" else output

    def _rule(self, query: Any, mask_type: str, window: Any) -> scores.Rule:
        causal = "causal" in mask_type
        left, right = window or (-1, -1)
        window = None if left < 0 and (causal or right <= 0) else (left, 0 if causal else right)
        sinks = query.new_zeros(query.shape[-2]) if self.softmax_type == "off-by-one" else self.softmax_offset
        dropout = self.attention_dropout if self.training else 0.0
        return scores.Rule(causal, self.softmax_scale, dropout, window, sinks, self.softcap or None, any_kernel=True)

    def _packed(self, query: Any, key: Any, value: Any, rule: scores.Rule, packing: dict[str, Any]) -> Any:
        from megatron.core.packed_seq_params import PackedSeqParams

        params = PackedSeqParams(qkv_format="thd", **packing)
        layout = boundaries.checked(params, self, query.device).cu_seqlens_q.mcompat_layout
        boundaries.check_tokens(layout, *query.shape[:-2])
        boundaries.check_tokens(layout, *key.shape[:-2])
        if query.dim() == 4:  # multi-latent attention keeps the batch axis on 0.11 and 0.12
            query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        return attend_layout(query, key, value, layout, rule).flatten(1)

    def _unpacked(
        self, query: Any, key: Any, value: Any, rule: scores.Rule, mask_type: str, mask: Any, bias: Any
    ) -> Any:
        """Takes [sequence, batch, heads, channels] and returns [sequence, batch, heads * channels]."""
        length, rows = query.shape[:2]
        if length < len(key) and self.attention_type == "self" and "causal" in self.attn_mask_type:
            # New tokens after a cache. Megatron turns the mask off, which is right only for one of them.
            rule = rule._replace(causal=True)
        hidden, padding = _read_mask(mask, mask_type)
        layout = whole_sequence(self, length, query.device)
        if length == len(key) and hidden is None and bias is None:
            # The rows of a batch are as independent as heads are, and lie next to them in memory.
            rule = rule if rule.sinks is None else rule._replace(sinks=rule.sinks.repeat(rows))
            output = attend_layout(query.flatten(1, 2), key.flatten(1, 2), value.flatten(1, 2), layout, rule)
            return output.reshape(length, rows, -1)
        if layout.group is not None:
            base.not_implemented("a padding mask, attention_bias or a KV cache under context parallelism")
        aligns_with_last = self.attention_type == "self" or "bottom_right" in mask_type
        output = scores.attend(query, key, value, rule, len(key) - length if aligns_with_last else 0, hidden, bias)
        output = output.reshape(length, rows, -1)
        return output if padding is None else output.masked_fill(padding.reshape(rows, length, 1).transpose(0, 1), 0)


def _read_mask(mask: Any, mask_type: str) -> tuple[Any, Any]:
    """The keys to hide, and the queries that are padding."""
    if mask_type == "arbitrary":
        return mask, None
    if "padding" not in mask_type:
        return None, None
    queries, keys = mask if isinstance(mask, (tuple, list)) else (mask, mask)
    if any(part is None or part.dtype != torch.bool or part.shape[1:-1] != (1, 1) for part in (queries, keys)):
        raise UsageError(f"attn_mask_type={mask_type} needs a boolean attention_mask of shape [batch, 1, 1, sequence]")
    return keys, queries
