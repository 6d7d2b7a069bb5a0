"""What `DotProductAttention.forward` does for packed batches, under context parallelism, and when fused."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.errors import UsageError
from mcompat.patches.attention.impl import boundaries, context_parallel, kernels, masks
from mcompat.patches.attention.impl.layout import Layout, Slot
from mcompat.patches.attention.impl.scores import Rule

_IS_CAUSAL = {"causal": True, "padding_causal": True, "causal_bottom_right": True, "padding": False, "no_mask": False}


def missing_feature(module: Any, attention_bias: Any) -> str | None:
    """The name of what this layer asks for and the fused kernels lack, if anything."""
    if attention_bias is not None:
        return "attention_bias"
    if getattr(module.scale_mask_softmax, "window_size", None) is not None:
        return f"window_size={module.config.window_size}"
    if getattr(module, "softmax_offset", None) is not None:
        return f"softmax_type={module.config.softmax_type!r}"
    if getattr(module.config, "attn_logit_softcapping", None) is not None:
        return "attn_logit_softcapping"
    return None


def _refuse_capture(query: Any) -> None:
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        refuse("fused local attention in a CUDA graph", why="every replay would keep this batch's boundaries and mask")


def _scale_and_dropout(module: Any) -> tuple[float, float]:
    # With `apply_query_key_layer_scaling`, Megatron divides the scale by the layer's number and multiplies later.
    dropout = module.attention_dropout
    return module.softmax_scale * (module.scale_mask_softmax.scale or 1), dropout.p if dropout.training else 0.0


def _generator(module: Any, dropout: float) -> Any:
    """The random state from which Megatron's own attention draws its dropout."""
    if not dropout or module.config.sequence_parallel:
        return contextlib.nullcontext()
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker().fork()


def attend_layout(query: Any, key: Any, value: Any, layout: Layout, rule: Rule) -> Any:
    """On [tokens, heads, channels]."""
    _refuse_capture(query)
    segments = layout.segments(rule.causal)
    if layout.group is not None:
        if rule.window and not rule.causal:
            refuse("a window without a causal mask under context parallelism")
        key, value = context_parallel.gather(key, value, layout.group, segments.key_rows)
    output = kernels.attend(query, key, value, segments, rule)
    return output if layout.padding is None else output.masked_fill(layout.padding, 0)


def _window(module: Any, layout: Layout) -> tuple[int, int] | None:
    """That of a bridge's local layer, if a sequence reaches it."""
    window = getattr(module, "mcompat_window", None)
    return window if window and max(slot.length for slot in layout.slots) > window[0] + 1 else None


def _attend(module: Any, query: Any, key: Any, value: Any, layout: Layout, causal: bool) -> Any:
    scale, dropout = _scale_and_dropout(module)
    with _generator(module, dropout):
        return attend_layout(query, key, value, layout, Rule(causal, scale, dropout, _window(module, layout)))


def packed(module: Any, query: Any, key: Any, value: Any, mask: Any, mask_type: Any, bias: Any, params: Any) -> Any:
    """Returns [tokens, heads * channels], as TransformerEngine does."""
    if feature := missing_feature(module, bias):
        refuse(f"{feature} with packed sequences", why="it needs TransformerEngine's attention")
    _refuse_capture(query)
    mask_type = module.attn_mask_type if mask_type is None else mask_type
    causal = _IS_CAUSAL.get(mask_type.name)
    if causal is None:
        refuse(f"attn_mask_type={mask_type.name} with packed sequences")
    layout = boundaries.checked(params, module, query.device).cu_seqlens_q.mcompat_layout
    boundaries.check_tokens(layout, *query.shape[:-2])
    boundaries.check_tokens(layout, *key.shape[:-2])
    if mask is not None and not masks.is_redundant(mask, layout, causal, module.layer_number):
        why = "within a packed sequence only the layer's mask type is obeyed; pass attention_mask=None, or do not pack"
        refuse("an attention_mask that hides keys, or shows later ones, in a packed batch", why=why)
    if query.dim() == 4:  # multi-latent attention keeps the batch axis on 0.11 and 0.12
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
    return _attend(module, query, key, value, layout, causal).flatten(1)


@functools.lru_cache(maxsize=16)
def _one_sequence(length: int, group: Any, device: Any, inference_mode: bool) -> Layout:
    """Inference mode is in the key because its tensors cannot be saved for a backward pass."""
    return Layout([Slot(0, length, length)], group, device)


def whole_sequence(module: Any, length: int, device: Any) -> Layout:
    """The layout of an unpacked batch, of whose sequences this rank holds `length` tokens."""
    group = context_parallel.group_of(module)
    ranks = 1 if group is None else group.size()
    context_parallel.check_divisible(length * ranks, ranks, "the sequence")
    return _one_sequence(length * ranks, group, device, torch.is_inference_mode_enabled())


def unpacked(module: Any, query: Any, key: Any, value: Any, mask: Any, bias: Any) -> Any:
    """Takes [sequence, batch, heads, channels] and returns [sequence, batch, heads * channels]."""
    if feature := missing_feature(module, bias):
        refuse(f"{feature} under context parallelism", why="it needs TransformerEngine's attention")
    _refuse_capture(query)
    length, rows = query.shape[:2]
    if key.shape[0] != length:
        refuse("a KV cache or cross-attention under context parallelism", why="queries and keys differ in length")
    layout = whole_sequence(module, length, query.device)
    if mask is not None and (mask.dtype != torch.bool or mask.dim() < 2):
        raise UsageError(f"attention_mask must be boolean over queries and keys, not {mask.dtype} {tuple(mask.shape)}")
    if mask is not None and not masks.is_plain_causal(mask, layout, module.layer_number):
        return _masked(module, query, key, value, mask, layout).reshape(length, rows, -1)
    # As in Megatron's own attention, a mask outranks the layer's mask type.
    causal = mask is not None or module.attn_mask_type.name == "causal"
    # The rows of a batch are as independent as heads are, and lie next to them in memory.
    output = _attend(module, query.flatten(1, 2), key.flatten(1, 2), value.flatten(1, 2), layout, causal)
    return output.reshape(length, rows, -1)


def _masked(module: Any, query: Any, key: Any, value: Any, mask: Any, layout: Layout) -> Any:
    if mask.shape[-1] != layout.total or mask.shape[-2] not in (1, layout.tokens, layout.total):
        raise UsageError(
            f"attention_mask has shape {tuple(mask.shape)}, but {layout.tokens} queries attend to {layout.total} keys"
        )
    if layout.group is not None:
        if _window(module, layout):
            refuse("a sliding window with an attention_mask of your own under context parallelism")
        key, value = context_parallel.gather(key, value, layout.group, layout.gathered_rows)
        mask = mask[..., layout.rows, :] if mask.shape[-2] == layout.total else mask
    scale, dropout = _scale_and_dropout(module)
    with _generator(module, dropout):
        return kernels.attend_masked(query, key, value, mask, scale, dropout)
