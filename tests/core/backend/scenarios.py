"""Models from TransformerEngine's spec, whoever serves it, and all that can be seen of one pass through them."""

import functools

import torch
from torch.nn.functional import silu

from mcompat.selftest.weights import shards
from mcompat.versions import matches
from tests.core.attention import batches
from tests.support import models

LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": silu, "num_query_groups": 2}
QWEN = {**LLAMA, "qk_layernorm": True}
EXPERTS = {**QWEN, "num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_token_dispatcher_type": "alltoall"}
GROUPED = {**EXPERTS, "moe_grouped_gemm": True}
LATENT = {"multi_latent_attention": True, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_layernorm": True}
LATENT |= {"qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16, "normalization": "RMSNorm"}
LATENT |= {"mscale": 1.0, "mscale_all_dim": 1.0}
FUSIONS = {"apply_rope_fusion": True, "bias_activation_fusion": True, "moe_permute_fusion": True}
TE_LOSS = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
_CAPACITY = {"moe_expert_capacity_factor": 0.75, "moe_pad_expert_input_to_capacity": True}
_RECOMPUTED = ["core_attn", "layernorm", "moe_act"]  # from 0.17 Megatron compiles a C++ extension for these
_MODELS = {
    "gpt": ("", {"add_bias_linear": True}),
    "dense": ("", QWEN),
    "zero-centred": ("", {**QWEN, "layernorm_zero_centered_gamma": True}),
    "zero-centred-gpt": ("", {"add_bias_linear": True, "layernorm_zero_centered_gamma": True}),
    "window": ("", {**LLAMA, "window_size": (3, 0)}),
    "sinks": (">=0.15", {**LLAMA, "softmax_type": "learnable", "window_size": (3, 0), "window_attn_skip_freq": 2}),
    "off-by-one": (">=0.15", {**LLAMA, "softmax_type": "off-by-one"}),
    "sequential": ("", EXPERTS),
    "grouped": ("", {**GROUPED, "moe_shared_expert_intermediate_size": 32}),
    "expert-biases": (">=0.15", {**GROUPED, "add_bias_linear": True}),
    "fused": (">=0.13", {**GROUPED, **FUSIONS, **TE_LOSS}),
    "gathered": ("", {**GROUPED, "moe_permute_fusion": True, "moe_token_dispatcher_type": "allgather"}),
    "capacity": ("", {**GROUPED, **_CAPACITY, "moe_permute_fusion": True}),
    "selective": (">=0.12,<0.17", {**GROUPED, "recompute_granularity": "selective", "recompute_modules": _RECOMPUTED}),
    "fused-router": (">=0.14", {**GROUPED, "moe_router_fusion": True, "moe_aux_loss_coeff": 0.1}),
    "te-activation": (">=0.18", {**QWEN, "use_te_activation_func": True}),  # before, Megatron cannot shard its state
    "latent": ("", LATENT),
    "fused-latent": (">=0.13", {**LATENT, "apply_rope_fusion": True}),
    "op-fuser": (">=0.20", {**QWEN, "use_transformer_engine_op_fuser": True, "fused_residual_rmsnorm": True}),
    "recomputed": ("", {**GROUPED, **batches.RECOMPUTE}),
    "mtp": (">=0.13", {**QWEN, "mtp_num_layers": 1}),
}
MODELS = {name: fields for name, (releases, fields) in _MODELS.items() if matches(releases)}
LAYOUTS = {
    "one": {},
    "tp": {"tensor_model_parallel_size": 2},
    "sp": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
    "ep": {"expert_model_parallel_size": 2},
    "cp": {"context_parallel_size": 2},
}
_MARKS = {"tensor_model_parallel": False, "partition_dim": -1, "sequence_parallel": False, "allreduce": True}


def renamed(name, changes):
    return functools.reduce(lambda text, pair: text.replace(*pair), changes.items(), name)


def build(name, layout="one", use_te=True, **fields):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer import MLATransformerConfig

    sizes = {key: size for key, size in LAYOUTS[layout].items() if key.endswith("size")}
    models.initialize(**{} if parallel_state.model_parallel_is_initialized() else sizes)  # gloo's threads would pile up
    fields = {"hidden_size": 64, **MODELS[name], **LAYOUTS[layout], **fields}
    config = models.config(MLATransformerConfig if "multi_latent_attention" in fields else None, **fields)
    spec = specs.get_gpt_decoder_block_spec(config, use_te)
    heads = {"mtp_block_spec": specs.get_gpt_mtp_block_spec(config, spec, use_te)} if "mtp_num_layers" in fields else {}
    return models.gpt(config, spec, **heads).to(batches.device(), config.params_dtype)


def describe(model):
    """Names, order and shapes; the marks that decide how gradients are summed; and the checkpoint's keys."""
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    sharded = model.sharded_state_dict()
    return {
        "state": [(name, getattr(value, "shape", None)) for name, value in model.state_dict().items()],
        "marks": {
            name: [getattr(parameter, mark, default) for mark, default in _MARKS.items()]
            for name, parameter in model.named_parameters()
        },
        "tensors": [(s.key, s.global_shape, s.global_offset, s.replica_id) for s in shards(sharded)],
        "objects": [value.unique_key for value in sharded.values() if isinstance(value, ShardedObject)],
    }


def observe(name, layout="one", states=None, **fields):
    """`states` has a state dict for each rank."""
    model = build(name, layout, **fields)
    if states:
        model.load_state_dict(states[torch.distributed.get_rank()])
    batch = {key: value.to(batches.device()) for key, value in models.batch(2, 16).items()}
    logits = []
    model.output_layer.register_forward_hook(lambda _, __, output: logits.append(output[0].detach().float().cpu() + 0))
    labels = batch["input_ids"].roll(-1, 1)
    losses = model(**batch, labels=labels, loss_mask=torch.ones_like(labels, dtype=torch.float32))
    losses.mean().backward()
    gradients = {key: p.grad.float().cpu() for key, p in model.named_parameters() if p.grad is not None}
    state = {key: value if value is None else value.cpu() for key, value in model.state_dict().items()}
    numbers = {"logits": logits, "losses": losses.detach().cpu(), "gradients": gradients}
    return {"description": describe(model), "state": state, "numbers": numbers}
