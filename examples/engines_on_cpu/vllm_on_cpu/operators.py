"""The operators of vLLM's CPU attention, in torch. A cache is [blocks, heads, tokens in a block, channels]."""

from itertools import pairwise

import torch


def find_slots(bounds, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(bounds.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def write_cache(key, value, key_cache, value_cache, slots, *formats):
    is_real = slots >= 0
    blocks, offsets = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[blocks, offsets] = new[: len(slots)][is_real]


def attend(query, key_cache, value_cache, output, bounds, lengths, scale, causal, alibi, window, _, block_table, *rest):
    soft_cap, _, sinks, *_ = rest
    if not causal or soft_cap or alibi is not None or sinks is not None:
        raise NotImplementedError("only plain causal attention is written in torch")
    for (start, end), length, blocks in zip(pairwise(bounds.tolist()), lengths.tolist(), block_table, strict=False):
        positions = torch.arange(length)
        places = blocks[positions // key_cache.shape[2]].long(), positions % key_cache.shape[2]
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if window >= 0:
            visible = visible.triu(length - (end - start) - window)
        by_token = query[start:end], key_cache.transpose(1, 2)[places], value_cache.transpose(1, 2)[places]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in by_token), visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def nothing(*args):
    pass


OPERATORS = {
    "compute_slot_mapping_kernel_impl": find_slots,
    "cpu_attn_reshape_and_cache": write_cache,
    "cpu_attention_with_kv_cache": attend,
    "get_scheduler_metadata": nothing,
    "init_cpu_memory_env": nothing,
}
