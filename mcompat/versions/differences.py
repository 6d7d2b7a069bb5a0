"""The one table of what makes a job's numbers depend on the release or the layout.

It feeds the warning when a model is built, `mcompat doctor` and docs/differences.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from mcompat._settings import NUMERICS
from mcompat.versions.job import Job

# A patch corrects it; a patch aligns it on request; no patch removes it; or it follows from a definition, on 0.21 too.
Standing = Literal["corrected", "aligned", "remains", "defined"]


class Difference(NamedTuple):
    id: str
    when: str  # the releases of megatron-core on which `summary` is true
    touches: Callable[[Job], Any] | None  # None: no option tells
    summary: str  # what differs, and by how much
    cure: str  # the patch's id, or else what to do
    factor: Callable[[Job], float] | None = None  # of the gradient in question, against 0.21's
    standing: Standing = "remains"

    @property
    def patch(self) -> str | None:
        return self.cure if self.standing in ("corrected", "aligned") else None

    @property
    def remedy(self) -> str:
        if self.standing == "aligned":
            return f"Set MCOMPAT_NUMERICS={NUMERICS}, or MCOMPAT_ENABLE={self.cure} for this alone."
        return f"Keep the patch {self.cure} on." if self.standing == "corrected" else self.cure

    def about(self, job: Job) -> str:
        return f"{self.summary} In this job the factor is {self.factor(job):.3g}." if self.factor else self.summary


def _standing(standing: Standing, *rows: Difference) -> Iterator[Difference]:
    return (row._replace(standing=standing) for row in rows)


_CORRECTED = _standing(
    "corrected",
    Difference(
        "two-rank-pipeline",
        "<0.20",
        lambda job: job.pp == 2 and job.vpp > 1 and job.batch_p2p_comm and not job.overlap_p2p_comm,
        "Two pipeline ranks with virtual stages swap activations and gradients, so the loss and every gradient are "
        "wrong.",
        "two-rank-pipeline-order",
    ),
    Difference(
        "send-in-flight",
        "<0.18",
        lambda job: job.vpp > 1 and job.overlap_p2p_comm and job.deallocate_pipeline_outputs,
        "An activation can be freed while it is being sent to the next pipeline stage.",
        "pipeline-send-in-flight",
    ),
    Difference(
        "expert-gradient-groups",
        "<0.19",
        lambda job: job.own_expert_layout and job.ep == 1,
        "Without expert parallelism, experts with a tensor-parallel size of their own have their gradients summed "
        "over the wrong ranks, and are over 60% off.",
        "expert-gradient-groups",
    ),
    Difference(
        "expert-gradient-norm",
        "<0.19",
        lambda job: job.num_moe_experts and max(job.tp, job.etp) > 1,
        "The gradient norm counts TransformerEngine's grouped experts on the first tensor-parallel rank alone, so "
        "clipping comes too late.",
        "expert-gradient-groups",
    ),
    Difference(
        "reduce-non-contiguous",
        "<0.19",
        lambda job: job.tp > 1,
        "The tensor-parallel all-reduce leaves a non-contiguous tensor as one rank's share.",
        "reduce-non-contiguous",
    ),
    Difference(
        "uninitialized-gradient-norm",
        "<0.18",
        lambda job: job.tp > 1 and not job.perform_initialization,
        "With perform_initialization=False the gradient norm counts the embedding and the local linear layers on the "
        "first tensor-parallel rank alone.",
        "uninitialized-split-marks",
    ),
    Difference(
        "mla-rotary-key-gradient",
        "",
        lambda job: job.multi_latent_attention and job.tp > 1,
        "The gradient of latent attention's shared rotary key comes from one tensor-parallel rank's heads, except "
        "with sequence parallelism and a replicated down projection.",
        "mla-tensor-parallel-gradients",
    ),
    Difference(
        "attention-sink-norm",
        ">=0.15,<0.21",
        lambda job: job.softmax_type == "learnable" and job.tp > 1,
        "The gradient norm counts the learnable softmax_offset of the first tensor-parallel rank alone.",
        "attention-sink-norm",
    ),
    Difference(
        "loss-of-gathered-logits",
        "",
        lambda job: job.tp > 1 and not job.parallel_output,
        "With labels and gathered logits, the loss is too large by the log of the tensor-parallel size.",
        "loss-of-gathered-logits",
    ),
    Difference(
        "label-smoothing-by-rank",
        "",
        lambda job: job.tp > 1 and job.label_smoothing,
        "Each tensor-parallel rank smooths the labels over its own part of the vocabulary, and gets another loss.",
        "label-smoothing-whole-vocabulary",
    ),
    Difference(
        "recompute-frozen-input",
        "",
        lambda job: job.recompute_granularity == "full",
        "If the embedding is frozen, as under LoRA, fully recomputed layers get no gradient.",
        "recompute-frozen-input",
    ),
    Difference(
        "global-loss-absent",
        "<0.15",
        lambda job: "global_aux_loss" in job.balancing,
        "global_aux_loss does not exist yet, and 0.14 trains without it. The job is refused.",
        "global-aux-loss-absent",
    ),
    Difference(
        "empty-microbatch",
        "<0.15",
        lambda job: not job.calculate_per_token_loss,
        "With a loss function of three values, a micro-batch in which no token counts makes every gradient NaN.",
        "empty-microbatch",
    ),
    Difference(
        "mtp-empty-mask",
        ">=0.12,<0.17",
        lambda job: job.mtp_num_layers,
        "With multi-token prediction, a micro-batch in which no token counts makes every gradient NaN.",
        "mtp-empty-mask",
    ),
    Difference(
        "mtp-position-copy",
        ">=0.12",
        lambda job: job.mtp_num_layers and job.pp > 1 and job.position_embedding_type == "learned_absolute",
        "Under pipelining, multi-token prediction trains a copy of the learned positions that is not tied to the "
        "first stage's, so each gets only part of the gradient, on 0.21 too. Training is refused.",
        "mtp-position-copy",
    ),
    Difference(
        "tied-fused-gradient",
        ">=0.12",
        lambda job: job.mtp_num_layers and job.pp > 1 and job.gradient_accumulation_fusion,
        "With multi-token prediction, pipelining and gradient_accumulation_fusion, a tied embedding loses a part of "
        "its gradient: up to 0.19 with apex, and from 0.20 without it.",
        "tied-fused-gradient",
    ),
    Difference(
        "mtp-gradient-summed",
        ">=0.12,<0.13",
        lambda job: job.mtp_num_layers and job.tp > 1,
        "The gradient through multi-token prediction is multiplied by the tensor-parallel size.",
        "mtp-tensor-parallel-gradient",
        lambda job: job.tp,
    ),
    Difference(
        "mtp-shifts-within-a-rank",
        ">=0.12,<0.14",
        lambda job: job.mtp_num_layers and job.cp > 1,
        "Multi-token prediction gets a wrong label at the end of each context-parallel piece.",
        "local-attention-mtp",
    ),
    Difference(
        "mtp-ignores-padded-offsets",
        ">=0.16,<0.20",
        lambda job: job.mtp_num_layers and job.packed,
        "Multi-token prediction shifts packed labels by cu_seqlens_q, so with gaps between the sequences it trains "
        "on wrong ones.",
        "local-attention-mtp",
    ),
    Difference(
        "expert-outputs-misordered",
        "<0.12",
        lambda job: job.num_moe_experts > job.ep > 1 and (job.etp or job.tp) > 1,
        "With expert and expert-tensor parallelism, the all-to-all dispatcher without moe_permute_fusion returns the "
        "experts' outputs to the wrong tokens, so the loss and every gradient are wrong.",
        "moe-dispatch-order",
    ),
    Difference(
        "expert-bias-rounded",
        "<0.12",
        lambda job: job.moe_router_enable_expert_bias and job.half_precision,
        "The expert bias is kept in half precision, where an update of 0.001 is lost from 0.5 on.",
        "router-half-precision",
    ),
    Difference(
        "precision-aware-no-update",
        ">=0.13,<0.14",
        lambda job: job.use_precision_aware_optimizer,
        "With fp32 master weights and no fp8_recipe, the precision-aware optimizer never sees a gradient.",
        "precision-aware-steps",
    ),
    Difference(
        "attention-scales-unsaved",
        ">=0.15",
        lambda job: job.fp8_dot_product_attention,
        "With delayed scaling, checkpoints lack the attention's FP8 scales, and a resumed run starts them from 1.",
        "te-attention-scales",
    ),
    Difference(
        "fp32-residual-ignored",
        "<0.17",
        lambda job: job.fp32_residual_connection and job.half_precision,
        "fp32_residual_connection is ignored from the first layer on.",
        "fp32-residual",
    ),
    Difference(
        "rampup-ignored",
        ">=0.18",
        lambda job: job.rampup_batch_size,
        "rampup_batch_size is ignored, so training starts at the full batch size.",
        "rampup-batch-size",
    ),
    Difference(
        "nested-rng-fork",
        "<0.16",
        None,
        "A fork of the random-number tracker inside a fork of the same name draws the same numbers again.",
        "nested-rng-fork",
    ),
)

_ALIGNED = _standing(
    "aligned",
    Difference(
        "cp-loss-never-scaled",
        "<0.12",
        lambda job: job.cp > 1 and not job.calculate_per_token_loss,
        "If the loss function returns two values, the gradients are divided by the context-parallel size, unless the "
        "framework makes up for it.",
        "cp-loss-scale",
        lambda job: 1 / job.cp,
    ),
    Difference(
        "cp-loss-always-scaled",
        ">=0.12,<0.13",
        lambda job: job.cp > 1 and not job.calculate_per_token_loss,
        "If the loss function returns three values, the gradients are multiplied by the context-parallel size, "
        "unless the framework makes up for it.",
        "cp-loss-scale",
        lambda job: job.cp,
    ),
    Difference(
        "cp-token-count",
        "<0.13",
        lambda job: job.cp > 1 and job.calculate_per_token_loss,
        "With calculate_per_token_loss the gradients are multiplied by the context-parallel size, unless the loss "
        "function sums its count of tokens over those ranks.",
        "cp-loss-scale",
        lambda job: job.cp,
    ),
    Difference(
        "router-losses-under-cp",
        "<0.16",
        lambda job: job.router_losses and job.cp > 1 and not job.calculate_per_token_loss,
        "The gradients of the balancing loss and the z-loss are divided by the context-parallel size.",
        "moe-loss-scale",
        lambda job: 1 / job.cp,
    ),
    Difference(
        "router-losses-not-per-token",
        "<0.12",
        lambda job: job.router_losses and job.calculate_per_token_loss,
        "With calculate_per_token_loss the gradients of the balancing loss and the z-loss are divided by the number "
        "of tokens on a data-parallel rank, and all but vanish.",
        "moe-loss-scale",
    ),
    Difference(
        "router-losses-per-token",
        ">=0.12,<0.19",
        lambda job: job.router_losses and job.calculate_per_token_loss and job.tp * job.cp > 1,
        "With calculate_per_token_loss the gradients of the balancing loss and the z-loss are divided by the tensor- "
        "and context-parallel sizes.",
        "moe-loss-scale",
        lambda job: 1 / (job.tp * job.cp),
    ),
    Difference(
        "sequence-loss-per-token",
        ">=0.16,<0.19",
        lambda job: "seq_aux_loss" in job.balancing and job.calculate_per_token_loss and job.micro_batch_size > 1,
        "With calculate_per_token_loss the gradient of seq_aux_loss is divided by the micro-batch size.",
        "moe-loss-scale",
        lambda job: 1 / job.micro_batch_size,
    ),
    Difference(
        "padded-token-count",
        ">=0.16,<0.20",
        lambda job: (
            job.padding_mask
            and job.calculate_per_token_loss
            and job.balancing
            and job.tp * job.cp * (job.dp if "global_aux_loss" in job.balancing else 1) > 1
        ),
        "With a padding mask and calculate_per_token_loss, the balancing loss takes its whole group's tokens for "
        "this rank's, which multiplies its gradient by the group's size.",
        "moe-loss-scale",
    ),
    Difference(
        "balancing-by-softmax",
        "<0.12",
        lambda job: job.balancing and job.moe_router_score_function == "sigmoid",
        "The balancing loss is computed from a softmax though the router uses a sigmoid: another function, with "
        "another gradient.",
        "moe-scores",
    ),
    Difference(
        "balancing-counts-routes",
        "<0.13",
        lambda job: (
            job.balancing
            and (
                job.moe_router_enable_expert_bias
                or job.moe_router_group_topk
                or (job.moe_expert_capacity_factor and "seq_aux_loss" in job.balancing)
                or (job.moe_router_score_function == "sigmoid" and job.moe_router_topk == 1)
            )
        ),
        "The balancing loss counts routes after the expert bias, the groups and the capacity, and not the plain "
        "scores' choice; its gradient changes by as much as those change the load.",
        "moe-scores",
    ),
    Difference(
        "balancing-in-half-precision",
        ">=0.12,<0.17",
        lambda job: (
            job.balancing
            and job.moe_router_score_function == "sigmoid"
            and job.half_precision
            and not job.moe_router_dtype
        ),
        "The balancing loss takes its sigmoid in half precision, which in bf16 rounds each score by up to 0.4%.",
        "moe-scores",
    ),
    Difference(
        "expert-group-rank",
        "<0.12",
        lambda job: (
            job.num_moe_experts and job.moe_router_group_topk and job.moe_router_topk // job.moe_router_group_topk != 2
        ),
        "A group of experts is ranked by its best two and not by its best topk // group_topk, so some tokens go to "
        "other experts.",
        "moe-scores",
    ),
    Difference(
        "mtp-weights-under-cp",
        ">=0.12,<0.21",
        lambda job: job.mtp_num_layers and job.cp > 1,
        "Each context-parallel rank weights the multi-token prediction loss by its own count of tokens; the gradient "
        "is off by as much as the counts differ.",
        "mtp-loss-weights",
    ),
    Difference(
        "mtp-weights-per-token",
        ">=0.12,<0.17",
        lambda job: job.mtp_num_layers and job.calculate_per_token_loss,
        "With calculate_per_token_loss the multi-token prediction loss is lighter by the share of tokens that its "
        "shifts lose, one a sequence for each depth.",
        "mtp-loss-weights",
    ),
    Difference(
        "mtp-positions",
        ">=0.12,<0.13",
        lambda job: job.mtp_num_layers and job.position_embedding_type == "learned_absolute",
        "Multi-token prediction embeds each shifted token at its old position, one too early for each depth.",
        "mtp-loss-weights",
    ),
    Difference(
        "mtp-counts-padding",
        ">=0.16,<0.20",
        lambda job: (
            job.mtp_num_layers and job.padding_mask and (job.router_losses or job.moe_router_enable_expert_bias)
        ),
        "The routers of multi-token prediction count padding as tokens: all of it to 0.17, and then one place a "
        "sequence for each depth.",
        "mtp-padding-mask",
    ),
    Difference(
        "fused-loss-in-bf16",
        "<0.20",
        lambda job: job.cross_entropy_loss_fusion and job.cross_entropy_fusion_impl == "native" and not job.bf16,
        "The fused cross-entropy rounds the gradient of fp32 and fp16 logits to bf16, by about 0.2%.",
        "fused-loss-precision",
    ),
    Difference(
        "mla-mscale-old",
        "<0.14",
        lambda job: job.multi_latent_attention and job.rotary_scaling_factor > 1 and job.mscale != job.mscale_all_dim,
        "Latent attention scales its logits by the square of 1 + 0.1 * mscale * ln(rotary_scaling_factor), where "
        "later releases use mscale_all_dim.",
        "mla-softmax-scale",
    ),
    Difference(
        "mla-default-scales",
        "<0.14",
        lambda job: (
            job.multi_latent_attention and job.rotary_scaling_factor > 1 and None in (job.mscale, job.mscale_all_dim)
        ),
        "mscale and mscale_all_dim default to 0.707, and later to 1.0 and 0.0; at the default rotary_scaling_factor "
        "the attention logits are 1.59 times as large.",
        "mla-default-scales",
    ),
    Difference(
        "null-tokenizer-size",
        "<0.18",
        lambda job: job.tokenizer_type.lower() == "nulltokenizer",
        "NullTokenizer(N) has N+1 tokens and ends a document with N; from 0.18 it has N, and ends one with N-1.",
        "null-tokenizer-size",
    ),
)

_REMAINING = (
    Difference(
        "mtp-loss-without-labels",
        ">=0.19",
        None,
        "A model with multi-token prediction that is called without labels makes them from its input and adds the "
        "prediction loss to the gradients; before 0.19 it added nothing.",
        "Build the model without its prediction block if it should not be trained.",
    ),
    Difference(
        "mtp-untrained-without-labels",
        ">=0.12,<0.19",
        lambda job: job.mtp_num_layers and not job.labels,
        "Called without labels, the model adds no multi-token prediction loss; from 0.19 it makes the labels from "
        "its input.",
        "Pass labels if the prediction block should be trained.",
    ),
    Difference(
        "gated-delta-norm",
        ">=0.16,<0.21",
        lambda job: (
            job.experimental_attention_variant in ("gated_delta_net", "gdn")
            and job.tp > 1
            and not job.sequence_parallel
        ),
        "The gradient of the gated delta net's output norm comes from one tensor-parallel rank's heads (read from "
        "the source).",
        "Turn on sequence_parallel, or use 0.21.",
    ),
    Difference(
        "optimizer-instances-stream",
        "<0.17",
        lambda job: job.overlap_grad_reduce and job.num_distributed_optimizer_instances > 1,
        "With several optimizer instances, overlapped reduction waits for the default CUDA stream, and so can read "
        "unfinished gradients from another (read from the source).",
        "Train on the default stream, or turn off overlap_grad_reduce.",
    ),
    Difference(
        "post-norm-residual-ignored",
        "",
        lambda job: job.apply_residual_connection_post_layernorm,
        "apply_residual_connection_post_layernorm is accepted, and no layer of megatron.core reads it.",
        "Use a layer of your own that does.",
    ),
    Difference(
        "token-dropping-ignored",
        "",
        lambda job: job.moe_token_dropping,
        "moe_token_dropping is accepted, and no token is dropped.",
        "Set moe_expert_capacity_factor.",
    ),
    Difference(
        "mla-query-norm",
        ">=0.19",
        None,
        "With qk_layernorm and no q_lora_rank, MLA has a norm before its query projection, which DeepSeek-V2-Lite and "
        "earlier releases lack.",
        "Build such a model through a bridge, which leaves the norm out.",
    ),
    Difference(
        "mla-mscale-new",
        ">=0.14",
        None,
        "MLA scales attention by `mscale_all_dim`, and `mscale` and `mscale_all_dim` default to 1.0 and 0.0; before "
        "0.14 it scaled by `mscale`, and both defaulted to 0.707.",
        "Pass both fields. Releases agree when the two are equal or rotary_scaling_factor is 1.",
    ),
    Difference(
        "param-groups-without-overrides",
        ">=0.18",
        None,
        "The private `_get_param_groups` and `_get_param_groups_and_buffers`, given config_overrides=None, apply "
        "weight decay to biases and norms and ignore decoupled_lr; before 0.18 they used the standard overrides.",
        "Pass get_standard_config_overrides(config). `get_megatron_optimizer` is not affected.",
    ),
    Difference(
        "muon-tp-mode",
        ">=0.20",
        lambda job: "muon" in job.optimizer and job.tp > 1 and not job.muon_tp_mode,
        'muon_tp_mode defaults to "duplicated"; before 0.20 it was "blockwise", which orthogonalises each '
        "tensor-parallel shard alone.",
        "Pass muon_tp_mode.",
    ),
    Difference(
        "muon-blockwise",
        ">=0.16,<0.20",
        lambda job: "muon" in job.optimizer and job.tp > 1 and job.muon_tp_mode in ("", "blockwise"),
        "By default Muon orthogonalises each tensor-parallel shard alone, so its update changes with the layout.",
        'Pass muon_tp_mode="duplicated", the default from 0.20.',
    ),
    Difference(
        "moe-defaults",
        ">=0.21",
        None,
        'moe_grouped_gemm defaults to True and moe_token_dispatcher_type to "alltoall"; before 0.21 they were False '
        'and "allgather". With TransformerEngine the first also changes the names of the experts\' parameters.',
        "Pass both, and pass moe_grouped_gemm to the layer spec function too.",
    ),
    Difference(
        "global-loss-under-dp",
        ">=0.15",
        lambda job: "global_aux_loss" in job.balancing and job.dp > 1,
        "The gradient of global_aux_loss is divided by the data-parallel size, on 0.21 too.",
        "Multiply its coefficient by the data-parallel size.",
        lambda job: 1 / job.dp,
    ),
)

_DEFINED = _standing(
    "defined",
    Difference(
        "balancing-by-microbatch",
        "",
        lambda job: job.balancing,
        "aux_loss balances each micro-batch by itself, and so does seq_aux_loss in a packed batch. global_aux_loss "
        "uses the load of the micro-batches so far.",
        "Keep the micro-batches the same when you change the layout.",
    ),
    Difference(
        "capacity-by-rank",
        "",
        lambda job: job.num_moe_experts and job.moe_expert_capacity_factor,
        "An expert's capacity applies to one rank's part of one micro-batch, so the layout decides which tokens are "
        "dropped.",
        "Keep the micro-batches and the tensor- and context-parallel sizes, or drop no tokens.",
    ),
    Difference(
        "mean-of-means",
        "",
        lambda job: not job.calculate_per_token_loss,
        "A loss function of three values gives the mean of each rank's and micro-batch's own mean, and so does the "
        "z-loss under a padding mask. With uneven masks that depends on the split.",
        "Set calculate_per_token_loss.",
    ),
    Difference(
        "mtp-by-microbatch",
        ">=0.12",
        lambda job: job.mtp_num_layers,
        "The multi-token prediction loss is a mean over each micro-batch, so with uneven masks it depends on the "
        "split.",
        "Set calculate_per_token_loss, which leaves only the tokens that the shifts lose.",
    ),
)

DIFFERENCES = (*_CORRECTED, *_ALIGNED, *_REMAINING, *_DEFINED)


def touching(job: Job, is_in_range: Callable[[str], bool]) -> list[Difference]:
    return [row for row in DIFFERENCES if row.touches and is_in_range(row.when) and row.touches(job)]
