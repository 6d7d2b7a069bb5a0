"""Copy Hugging Face weights into a model with experts, for which verl up to 0.7 has no loader of its own."""

import re

import torch

_RENAMED = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
    "embedding.word_embeddings.": "model.embed_tokens.",
    "decoder.final_layernorm.": "model.norm.",
    "output_layer.": "lm_head.",
    "decoder.": "model.",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention": "self_attn",
    "linear_proj": "o_proj",
    "linear_fc2": "down_proj",
    "local_experts.": "",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router.": "gate.",
}
_GROUPED_QUERY = {
    "shared_experts.gate_weight": "shared_expert_gate.weight",
    "shared_experts.": "shared_expert.",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
}
_LATENT = {
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}


def _parts(name, state, config):
    """The tensors that make up a parameter. Tensor parallelism splits each of them on its own."""
    for ours, theirs in {**_RENAMED, **(_LATENT if config.multi_latent_attention else _GROUPED_QUERY)}.items():
        name = name.replace(ours, theirs)
    if "linear_qkv" in name:
        parts = [state[name.replace("linear_qkv", f"{part}_proj")] for part in "qkv"]
        return [torch.cat([part.unflatten(0, (config.num_query_groups, -1)) for part in parts], 1).flatten(0, 1)]
    if "linear_fc1" in name:
        return [state[name.replace("linear_fc1", part)] for part in ("gate_proj", "up_proj")]
    return [state[name]]


def _own_slice(parts, weight):
    from megatron.core import parallel_state

    whole = torch.cat(parts)
    if whole.shape == weight.shape:
        return whole
    size, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    axis = int(whole.shape[0] == weight.shape[0])
    return torch.cat([part.chunk(size, axis)[rank] for part in parts])


def unwrap(chunk):
    while hasattr(chunk, "module"):
        chunk = chunk.module
    return chunk


@torch.no_grad()
def load(chunk, state):
    """Fill one model chunk, under any wrappers, from a Hugging Face state dict."""
    chunk = unwrap(chunk)
    numbers = [layer.layer_number - 1 for layer in chunk.decoder.layers]
    biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias")]
    for name, weight in (*chunk.named_parameters(), *biases):
        name = re.sub(r"(?<=layers\.)\d+", lambda local: str(numbers[int(local[0])]), name)
        weight.copy_(_own_slice(_parts(name, state, chunk.config), weight))
