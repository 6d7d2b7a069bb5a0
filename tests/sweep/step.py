"""One step of a cell through Megatron's own model, schedule, DDP and optimizer, on this rank.

It uses each release's own interface, so that it runs without the patches too.
"""

import functools
import re

import torch

import mcompat
from mcompat.versions import matches
from tests.support import models
from tests.sweep import problem
from tests.sweep.cells import LENGTH

_RENAMED = {
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"experts\.(linear_fc\d)\.weight(\d)": r"experts.\2.\1.weight",
    r"local_experts\.": "",
    r"transformer_layer|mtp_model_layer": "layer",
}
_COLUMNS = r"(word_embeddings|output_layer)\.weight|linear_qkv|linear_fc1|eh_proj"
_ROWS = r"(linear_proj|linear_fc2)\.weight"


def initialize(cell):
    from megatron.core import parallel_state

    parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None  # 0.11 keeps the last layout's when it is destroyed
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=cell.tp,
        context_parallel_size=cell.cp,
        pipeline_model_parallel_size=cell.pp,
        virtual_pipeline_model_parallel_size=cell.vpp if cell.vpp > 1 else None,
        expert_model_parallel_size=cell.ep,
        expert_tensor_parallel_size=cell.etp or cell.tp,
    )


def _te_spec():
    return torch.cuda.is_available() or models.uses_te_spec()


def _fusions(cell):
    """The torch backend's."""
    names = ["gradient_accumulation_fusion", "apply_rope_fusion", *["moe_permute_fusion"] * cell.moe]
    return dict.fromkeys(names, True) if models.uses_te_spec() else {}


def _recomputation(cell):
    if cell.recompute in ("", "attention"):
        return {"recompute_granularity": "selective" if cell.recompute else None}
    if cell.recompute == "modules":
        modules = ["moe"] * cell.moe + ["core_attn"] + ["layernorm", "moe_act" if cell.moe else "mlp"]
        supported = [name for name in modules if name != "moe_act" or _te_spec()]
        return {"recompute_granularity": "selective", "recompute_modules": supported}
    return {
        "recompute_granularity": "full",
        "recompute_method": "block" if cell.recompute == "block" else "uniform",
        "recompute_num_layers": 2 if cell.recompute == "uneven" else 1,
    }


def _experts(cell):
    fields = {
        "num_moe_experts": problem.EXPERTS,
        "moe_router_topk": problem.TOP_K,
        "moe_ffn_hidden_size": problem.WIDTH,
        "moe_grouped_gemm": _te_spec(),
        "moe_router_load_balancing_type": cell.balancing,
        "moe_aux_loss_coeff": problem.BALANCING * (cell.balancing != "none"),
        "moe_z_loss_coeff": problem.Z_LOSS if cell.z_loss else None,
        "moe_expert_capacity_factor": cell.capacity or None,
        "expert_model_parallel_size": cell.ep,
        "expert_tensor_parallel_size": cell.etp or cell.tp,
    }
    extras = {
        "shared-expert": {"moe_shared_expert_intermediate_size": problem.WIDTH, "moe_shared_expert_gate": True},
        "dense-first": {"moe_layer_freq": [int(index >= cell.layers // 2) for index in range(cell.layers)]},
        "expert-bias": {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": problem.BIAS_RATE,
        },
        "expert-groups": {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_pre_softmax": True},
    }
    return fields | {key: value for extra in cell.extras for key, value in extras.get(extra, {}).items()}


def configure(cell):
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer import TransformerConfig

    overlaps_sends = cell.has("overlap") and cell.vpp > 1
    return TransformerConfig(
        num_layers=cell.layers,
        hidden_size=problem.HIDDEN,
        num_attention_heads=problem.HEADS,
        num_query_groups=problem.GROUPS,
        ffn_hidden_size=problem.WIDTH,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=cell.has("biases"),
        qk_layernorm=cell.has("qk-norm"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=cell.tp,
        sequence_parallel=cell.sp,
        context_parallel_size=cell.cp,
        pipeline_model_parallel_size=cell.pp,
        virtual_pipeline_model_parallel_size=cell.vpp if cell.vpp > 1 else None,
        variable_seq_lengths=cell.has("variable-lengths"),
        moe_token_dispatcher_type="allgather" if cell.has("allgather") else "alltoall",
        overlap_p2p_comm=overlaps_sends,
        batch_p2p_comm=not overlaps_sends,
        deallocate_pipeline_outputs=overlaps_sends,
        cross_entropy_loss_fusion=cell.has("fused-loss"),
        distribute_saved_activations=cell.has("distributed-activations"),
        calculate_per_token_loss=cell.loss == "per-token",
        perform_initialization=cell.initialized,
        finalize_model_grads_func=finalize_model_grads,
        **_recomputation(cell),
        **_fusions(cell),
        **(_experts(cell) if cell.moe else {}),
        **({"mtp_num_layers": cell.mtp, "mtp_loss_scaling_factor": problem.MTP} if cell.mtp else {}),
    )


def _chunk(cell, config, stage):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    te, place = _te_spec(), stage * cell.pp + parallel_state.get_pipeline_model_parallel_rank()
    virtual = {"vp_stage": stage} if cell.vpp > 1 and matches(">=0.13") else {}
    if cell.vpp > 1 and not virtual:
        parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
    norm = {"normalization": "RMSNorm"} if matches(">=0.12") and not te else {}
    make = specs.get_gpt_layer_with_transformer_engine_spec if te else specs.get_gpt_layer_local_spec
    spec = last = make(config.num_moe_experts, te and cell.moe, cell.has("qk-norm"), **norm)
    # TransformerEngine's attention does these in half precision only.
    if torch.cuda.is_available() and (cell.cp > 1 or cell.packing):
        spec.submodules.self_attention.submodules.core_attention = DotProductAttention
    if cell.has("dense-first"):
        spec = specs.get_gpt_decoder_block_spec(config, te, **norm, **virtual)
    model = GPTModel(
        config,
        spec,
        problem.VOCABULARY,
        LENGTH,
        pre_process=place == 0,
        post_process=place == cell.pp * cell.vpp - 1,
        share_embeddings_and_output_weights=cell.tied,
        position_embedding_type="learned_absolute" if cell.has("learned-positions") else "rope",
        **virtual,
        **({"mtp_block_spec": specs.get_gpt_mtp_block_spec(config, last, te, **virtual)} if cell.mtp else {}),
    )
    model.model_type, model.first_layer = ModelType.encoder_or_decoder, place * cell.layers // (cell.pp * cell.vpp)
    return model.cuda()


def _tensors(cell, model):
    """Each weight with the oracle's name for it, and the (axis, parts, part) of the whole that this rank holds."""
    from megatron.core import parallel_state as state

    def shift(pattern, offset, name):
        return re.sub(rf"(?<={pattern}\.)\d+", lambda match: str(int(match[0]) + offset), name)

    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in (*model.named_parameters(), *biases):
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        name = shift(r"decoder\.layers", model.first_layer, name)
        name = shift(r"\.experts", state.get_expert_model_parallel_rank() * problem.EXPERTS // cell.ep, name)
        share = cell.tp, state.get_tensor_model_parallel_rank()
        if ".experts." in name:
            share = cell.etp or cell.tp, state.get_expert_tensor_parallel_rank()
        if cell.tied and name == "output_layer.weight":
            if cell.mtp:  # the last stage then uses its copy of the embedding
                continue
            name = "embedding.word_embeddings.weight"
        axis = 0 if re.search(_COLUMNS, name) else 1 if re.search(_ROWS, name) else None
        yield name, (0, 1, 0) if axis is None else (axis, *share), tensor


def part(name, split, whole):
    axis, parts, index = split
    halves = whole.chunk(2 if "linear_fc1" in name else 1)  # the gate and the up projection are split alike
    return torch.cat([half.chunk(parts, axis)[index] for half in halves])


def build(cell):
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = configure(cell)
    chunks = [_chunk(cell, config, stage) for stage in range(cell.vpp)]
    if cell.value_head:
        mcompat.attach_value_head(chunks)
    for name, split, tensor in (each for chunk in chunks for each in _tensors(cell, chunk)):
        shape = [size * (split[1] if axis == split[0] else 1) for axis, size in enumerate(tensor.shape)]
        tensor.data.copy_(part(name, split, problem.weight(name, shape)))
    return chunks


def _inputs(cell, batch, rows):
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams

    places = problem.held(cell, batch, rows, parallel_state.get_context_parallel_rank())
    tokens, positions, labels, mask, padding = (
        each.take(places).cuda() for each in (batch.tokens, batch.positions, batch.labels, batch.mask, batch.padding)
    )
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": None}
    if cell.packing:
        sizes = [size for row in rows for size in batch.slots[row]]
        lengths = [int(each.sum()) for each in batch.real[rows].flatten().split(sizes)]
        real, padded = (torch.tensor([0, *each]).cumsum(0).int().cuda() for each in (lengths, sizes))
        gaps = {"cu_seqlens_q_padded": padded, "cu_seqlens_kv_padded": padded} if cell.packing == "gaps" else {}
        inputs["packed_seq_params"] = PackedSeqParams(
            qkv_format="thd", cu_seqlens_q=real, cu_seqlens_kv=real, max_seqlen_q=LENGTH, max_seqlen_kv=LENGTH, **gaps
        )
    inputs |= {"loss_mask": mask} if cell.mtp else {}
    inputs |= {"padding_mask": padding} if cell.has("padding-mask") else {}
    return inputs, labels, mask


def _forward_step(cell, batch, iterator, model):
    inputs, labels, mask = _inputs(cell, batch, next(iterator))

    def loss_function(output):
        losses = (output[..., 0] - labels / problem.VOCABULARY).square() if cell.value_head else output
        total = (losses * mask).sum()
        report = {"loss": total.item() / batch.mask.sum().item()}
        if cell.loss == "two-values":  # this rank's part of the global mean, times what Megatron will divide by
            return total * cell.dp * cell.count / batch.mask.sum().item(), report
        return total, mask.sum().int(), report

    return model(**inputs, labels=None if cell.value_head else labels), loss_function


def _gather_gradients(ddp):
    """The distributed optimizer leaves each rank one share of every bucket."""
    for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            shares = list(bucket.grad_data.chunk(group.size()))
            torch.distributed.all_gather(shares, shares[group.rank()].clone(), group=group)


def trainer(cell, chunks):
    """The chunks inside DDP, their optimizer, and a function that runs the schedule over the global batch."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    config, sharding = chunks[0].config, {"use_distributed_optimizer": cell.distributed_optimizer}
    reduction = {"overlap_grad_reduce": cell.has("overlap"), "average_in_collective": cell.has("average-in-collective")}
    ddps = [DistributedDataParallel(config, DistributedDataParallelConfig(**sharding, **reduction), c) for c in chunks]
    if cell.has("overlap"):
        config.no_sync_func = [ddp.no_sync for ddp in ddps] if cell.vpp > 1 else ddps[0].no_sync
    adam = {"lr": problem.RATE, "adam_eps": problem.EPSILON, "weight_decay": problem.DECAY}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(**adam, **sharding, clip_grad=problem.CLIP if cell.clip else 1e9), ddps
    )
    for group in optimizer.param_groups:  # as the scheduler does
        group["weight_decay"] = problem.DECAY * group["wd_mult"]
    mine, batch = problem.microbatches(cell)[parallel_state.get_data_parallel_rank()], problem.global_batch(cell)
    size = mine.shape[1]

    def run_schedule():
        for ddp in ddps:
            ddp.zero_grad_buffer()
        optimizer.zero_grad()
        return get_forward_backward_func()(
            forward_step_func=functools.partial(_forward_step, cell, batch),
            data_iterator=[iter(mine) for _ in ddps],
            model=ddps,
            num_microbatches=cell.count,
            seq_length=LENGTH * (size if cell.packing else 1),
            micro_batch_size=1 if cell.packing else size,
        )

    return ddps, optimizer, run_schedule


def step(cell):
    """This rank's part of the loss, the gradient norm, and its parts of the gradients and of the updated weights."""
    models.forget_logged_losses()
    chunks = build(cell)
    ddps, optimizer, run_schedule = trainer(cell, chunks)
    loss = sum(report["loss"] for report in run_schedule()) / cell.tp
    for ddp in ddps if cell.distributed_optimizer else ():
        _gather_gradients(ddp)
    tensors = [each for chunk in chunks for each in _tensors(cell, chunk)]
    gradients = [(name, split, _plain(each.main_grad)) for name, split, each in tensors if each.requires_grad]
    norm = float(optimizer.step()[1])
    weights = [(name, split, _plain(each)) for name, split, each in tensors]
    return {"loss": loss, "norm": norm, "gradients": gradients, "weights": weights}


def _plain(tensor):
    return tensor.detach().cpu().numpy().copy()
