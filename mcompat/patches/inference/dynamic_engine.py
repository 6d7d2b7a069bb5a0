"""The dynamic engine's paged attention exists only as flash-attn's kernels. Without them it now runs on torch's.

Requests are attended to one at a time, so this is for tests and small runs. Sliding windows are followed; attention
sinks, soft-capping and multi-latent attention are refused. On the CPU device the cache is written by Megatron's own
torch code and not by its triton kernel. 0.12 asks for `nvidia_chunked_flash_attn`, and gets the same.

It can go when Megatron has a paged attention of its own.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, has_parameter, mentions, replace, signature_of, wrap
from mcompat.patches._declare import on
from mcompat.patches.inference._shared import INFERENCE, no_flash_attn, on_cpu_device

_ATTENTION = "megatron.core.transformer.attention"
_CONTEXT = f"{INFERENCE}.contexts.dynamic_context"
_METHOD = f"{_ATTENTION}:Attention.flash_decode_and_prefill"
_BLOCK_SIZE = 256  # the default of later releases


def attend_with_torch(original: Function) -> Function:
    signature = signature_of(original)

    def flash_decode_and_prefill(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.inference.impl.paged_attention import attend

        given = signature.bind(*args, **kwargs).arguments
        layer, query, keys, values, bounds = (given[name] for name in ("self", "q", "k", "v", "cu_seqlens_q"))
        if "block_table" in given:
            return attend(layer, query, keys, values, bounds, given["seqlens_k"], given["block_table"])
        keys, table = keys
        return attend(layer, query, keys, values, bounds, given["cu_seqlens_k"].diff(), table).transpose(0, 1)

    return flash_decode_and_prefill


def blocks_for_addresses(original: Function) -> Function:
    """0.12 hands its kernel the blocks' addresses, and passes the keys on without looking at them."""

    def key_value_cache(self: Any, layer_number: int) -> Any:
        keys, values = self.memory_buffer[:, :, layer_number - 1].unbind(1)
        return (keys, self.curr_chunk_ids.view(-1, self.max_kv_chunk_count)), values

    return key_value_cache


def any_version(version: str) -> bool:
    return True


def block_size(*args: Any) -> tuple[int, int]:
    return _BLOCK_SIZE, _BLOCK_SIZE


_FIRST, _LATER = on("<0.13"), on(">=0.13")

PATCH = Patch(
    id="dynamic-engine-without-flash-attn",
    symptom="ModuleNotFoundError: No module named 'flash_attn'",
    when=on(">=0.12"),
    actions=[
        wrap(_METHOD, attend_with_torch, needed=all_of(no_flash_attn, has_parameter("cu_seqlens_q"))),
        # Only this module's copies of the names, which guard the method above.
        replace(
            f"{_ATTENTION}:is_fa_min_version",
            lambda _: any_version,
            needed=no_flash_attn,
            confirm=has_parameter("version"),
            when=_LATER,
        ),
        replace(f"{_ATTENTION}:flash_decode_and_prefill_kernel", lambda _: True, needed=no_flash_attn, when=_FIRST),
        replace(f"{_CONTEXT}:_get_block_size", lambda _: block_size, needed=no_flash_attn, when=_FIRST),
        wrap(
            f"{_CONTEXT}:DynamicInferenceContext.key_value_cache",
            blocks_for_addresses,
            needed=all_of(no_flash_attn, mentions("curr_chunk_key_ptrs")),
            when=_FIRST,
        ),
        replace(
            f"{_CONTEXT}:triton_append_key_value_cache",
            lambda _: None,
            needed=all_of(on_cpu_device, bool),
            confirm=has_parameter("memory_buffer"),
            when=on(">=0.15"),
        ),
    ],
)
