"""Split, norm and rotate a packed QKV projection in one step, for the layers where that is all Megatron does."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import UsageError
from mcompat.patches.attention.impl import boundaries, rope
from mcompat.patches.attention.impl.layout import Layout
from mcompat.patches.attention.impl.memo import Memo
from mcompat.patches.attention.impl.triton_support import DTYPES, has_triton
from mcompat.patches.backend.impl.norms import RMSNorm

# Each of these adds a step between the projection and the core attention, or changes the rope.
_OTHER_STEPS = (
    "attention_output_gate",
    "flash_decode",
    "fused_single_qkv_rope",
    "multi_latent_attention",
    "rotary_interleaved",
    "test_mode",
    "yarn_rotary_scaling_factor",
    "fine_grained_activation_offloading",
)
_tables: Memo[tuple[Any, Any, Any]] = Memo()


def _norm_kind(norm: Any, channels: int) -> str | None:
    if norm is None or type(norm).__name__ == "IdentityOp":
        return "none"
    # Megatron's DDP waits for a parameter's all-gather in a hook, which only a call of the module runs.
    hooked = norm._forward_pre_hooks or norm._forward_hooks or norm._backward_pre_hooks or norm._backward_hooks
    plain = type(norm) is torch.nn.RMSNorm or (type(norm) is RMSNorm and not norm.zero_centered_gamma)
    if not plain or hooked or "forward" in norm.__dict__:
        return None
    return "rms" if type(norm.weight) is torch.nn.Parameter and norm.weight.shape == (channels,) else None


def fits(layer: Any, hidden_states: Any, table: Any) -> bool:
    if not has_triton(hidden_states.device) or not isinstance(table, torch.Tensor) or table.requires_grad:
        return False
    config, channels = layer.config, layer.hidden_size_per_attention_head
    skips_rope = getattr(config, "no_rope_freq", None)
    heads = config.num_attention_heads + 2 * config.num_query_groups
    return (
        table.shape[1:] == (1, 1, channels)
        and hidden_states.dtype in DTYPES
        and not torch.is_autocast_enabled()
        and not any(getattr(config, name, None) for name in _OTHER_STEPS)
        and not (skips_rope and skips_rope[layer.layer_number - 1])
        and config.num_query_groups >= config.tensor_model_parallel_size
        and getattr(layer.linear_qkv, "output_size", heads * channels) == heads * channels
        and (kind := _norm_kind(layer.q_layernorm, channels)) is not None
        and kind == _norm_kind(layer.k_layernorm, channels)
        and (kind == "none" or layer.q_layernorm.eps == layer.k_layernorm.eps is not None)
    )


class FusedRope:
    def __init__(self, table: Any, layout: Layout | None, layer: Any) -> None:
        self.table, self.layout, self.layer = table, layout, layer

    def _cos_sin(self, length: int, rows: int) -> tuple[Any, Any, Any]:
        if self.layout is not None:
            angles, kept = rope.rows_for_tokens(self.table, self.layout, self.layer.config), self.table
        elif len(self.table) < length:
            raise UsageError(f"the rotary table has {len(self.table)} rows, but the sequence has {length} tokens")
        else:
            angles, kept = self.table[:length].repeat_interleave(rows, 0), None
        angles = angles.float().flatten(1).contiguous()
        return angles.cos(), angles.sin(), kept

    def split_and_rotate(self, mixed: Any) -> Any:
        """[tokens, batch, groups * (queries + 2) * channels] to three of [tokens, batch, heads, channels]."""
        from mcompat.patches.attention.impl.fused_rope_kernels import SplitNormRotate

        layer, shape = self.layer, mixed.shape[:2]
        if self.layout is not None:
            boundaries.check_tokens(self.layout, *shape)
        owner = self.layout or self.table
        cos, sin, _ = _tables.get(owner, [self.table], shape, layer.layer_number, lambda: self._cos_sin(*shape))
        groups = layer.num_query_groups_per_partition
        queries = layer.num_attention_heads_per_partition // groups
        norms = (None, None, 0.0)
        if isinstance(layer.q_layernorm, (torch.nn.RMSNorm, RMSNorm)):
            norms = (layer.q_layernorm.weight, layer.k_layernorm.weight, layer.q_layernorm.eps)
        return SplitNormRotate.apply(mixed, *norms, cos, sin, groups, queries)
