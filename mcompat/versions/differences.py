"""Numbers that differ between releases for one program. No patch changes them by default; the doctor lists them."""

from __future__ import annotations

from typing import NamedTuple


class Difference(NamedTuple):
    """`when` is the range of megatron-core releases on which `summary` is true."""

    id: str
    when: str
    summary: str
    remedy: str


DIFFERENCES = (
    Difference(
        "cp-loss-never-scaled",
        "<0.12",
        "Under context parallelism the loss is never multiplied by the group's size; "
        "from 0.12 it is for a loss function that returns two values.",
        "Set MCOMPAT_ENABLE=cp-loss-scale to scale as 0.13 and later do, unless your framework corrects for it.",
    ),
    Difference(
        "cp-loss-always-scaled",
        ">=0.12,<0.13",
        "Under context parallelism a loss function that returns three values has its loss multiplied by the "
        "group's size; on every other release it does not.",
        "Set MCOMPAT_ENABLE=cp-loss-scale to scale as 0.13 and later do, unless your framework corrects for it.",
    ),
    Difference(
        "mla-mscale-old",
        "<0.14",
        "MLA scales attention by `mscale`, and `mscale` and `mscale_all_dim` default to 0.707; "
        "from 0.14 it scales by `mscale_all_dim`, and they default to 1.0 and 0.0.",
        "Pass both fields. If they differ, set MCOMPAT_ENABLE=mla-softmax-scale to scale as 0.14 and later do.",
    ),
    Difference(
        "mla-mscale-new",
        ">=0.14",
        "MLA scales attention by `mscale_all_dim`, and `mscale` and `mscale_all_dim` default to 1.0 and 0.0; "
        "before 0.14 it scaled by `mscale`, and both defaulted to 0.707.",
        "Pass both fields. Releases agree when the two are equal or rotary_scaling_factor is 1.",
    ),
    Difference(
        "padded-token-count",
        ">=0.16,<0.20",
        "With a padding mask under tensor or context parallelism, the MoE router is given the whole group's token "
        "count as this rank's; from 0.20 it gets its own.",
        "Use 0.20 or later to combine padding_mask, an auxiliary loss and those kinds of parallelism.",
    ),
    Difference(
        "mtp-ignores-padded-offsets",
        ">=0.16,<0.20",
        "Multi-token prediction shifts packed labels by cu_seqlens_q and ignores cu_seqlens_q_padded; "
        "from 0.20 it uses the padded offsets.",
        "Pass the padded offsets in both fields and mask the padding in the loss, or use 0.20 or later.",
    ),
    Difference(
        "param-groups-without-overrides",
        ">=0.18",
        "The private `_get_param_groups` and `_get_param_groups_and_buffers`, given config_overrides=None, apply "
        "weight decay to biases and norms and ignore decoupled_lr; before 0.18 they used the standard overrides.",
        "Pass get_standard_config_overrides(config). `get_megatron_optimizer` is not affected.",
    ),
    Difference(
        "mtp-loss-without-labels",
        ">=0.19",
        "A model with multi-token prediction that is called without labels makes them from its input and adds the "
        "prediction loss to the gradients; before 0.19 it added nothing.",
        "Build the model without its prediction block if it should not be trained.",
    ),
    Difference(
        "muon-tp-mode",
        ">=0.20",
        'muon_tp_mode defaults to "duplicated"; before 0.20 it was "blockwise", which orthogonalises each '
        "tensor-parallel shard alone.",
        "Pass muon_tp_mode.",
    ),
    Difference(
        "moe-defaults",
        ">=0.21",
        'moe_grouped_gemm defaults to True and moe_token_dispatcher_type to "alltoall"; before 0.21 they were False '
        'and "allgather". With TransformerEngine the first also changes the names of the experts\' parameters.',
        "Pass both, and pass moe_grouped_gemm to the layer spec function too.",
    ),
)
