"""Helpers and keywords that only some releases have, and that scripts import or pass with no guard.

These work in full everywhere: `get_canonical_lr_for_logging`, `check_config_overrides_consistency`,
`convert_cuda_rng_state`, `router_gating_linear`, `convert_schedule_table_to_order`, `has_separate_all_gather_group`,
and the MoE layers' default groups under both names. `softmax_offset`, the softmax's `window_size`, `force_all_reduce`
and `force_reset_rng` are accepted when off. The Muon optimizer, `set_model_to_sequence_parallel` and the order of
overlapped expert communication import, and refuse when called.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, wrap
from mcompat.patches._declare import Neutral, backport, backported_module, drop_neutral, names_in, on

_SOURCE, _ORDER = "utils.later_helpers", "convert_schedule_table_to_order"
_STAND_INS = "utils.stand_ins"
_SOFTMAX = "megatron.core.fusions.fused_softmax:FusedScaleMaskSoftmax"

# Each module, its names, and the releases that lack them.
_WORKING = (
    ("optimizer_param_scheduler", "get_canonical_lr_for_logging", "<0.16"),
    ("optimizer", "check_config_overrides_consistency", "<0.16"),
    ("tensor_parallel.random", "convert_cuda_rng_state", "<0.16"),
    ("transformer.moe.moe_utils", "router_gating_linear", "<0.13"),
    ("transformer.moe.moe_utils", "get_default_pg_collection", "<0.15"),
    ("transformer.moe.moe_utils", "get_default_model_comm_pgs", "<0.13"),
    ("transformer.moe.moe_utils", "get_default_model_comm_pgs", ">=0.15"),
    *(("parallel_state", "has_separate_all_gather_group", releases) for releases in ("<0.16", ">=0.18")),
    *(("pipeline_parallel.schedules", _ORDER, releases) for releases in ("<0.12", ">=0.16")),
    *(("transformer.cuda_graphs", _ORDER, releases) for releases in ("<0.16", ">=0.21")),
)
_REFUSING = (
    ("transformer.utils", "set_model_to_sequence_parallel", "<0.13"),
    *(("transformer.cuda_graphs", "get_overlap_moe_expert_parallel_comm_order", each) for each in ("<0.16", ">=0.21")),
)
_FORCED = {"force_all_reduce": Neutral((False, None), since="0.16")}
_KEYWORDS = (
    (f"{_SOFTMAX}.__init__", {"window_size": Neutral((None,), since="0.15")}, "<0.15"),
    ("megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.finish_grad_sync", _FORCED, "<0.16"),
    ("megatron.core.distributed.finalize_model_grads:finalize_model_grads", _FORCED, "<0.16"),
    (
        "megatron.core.tensor_parallel.random:model_parallel_cuda_manual_seed",
        {"force_reset_rng": Neutral((False,), since="0.14")},
        "<0.14",
    ),
)


def accept_no_offset(original: Function) -> Function:
    def forward(self: Any, input: Any, mask: Any, softmax_offset: Any = None) -> Any:
        if softmax_offset is not None:
            refuse("A softmax with an offset", since="0.15")
        return original(self, input, mask)

    return forward


PATCH = Patch(
    id="later-helpers",
    symptom="ImportError: cannot import name 'get_canonical_lr_for_logging'",
    when=on(">=0.11"),
    actions=[
        *(each for module, name, range_ in _WORKING for each in backport(module, name, _SOURCE, range_)),
        *(each for module, name, range_ in _REFUSING for each in backport(module, name, _STAND_INS, range_)),
        backported_module("optimizer.muon", {_STAND_INS: "get_megatron_muon_optimizer"}, "<0.16"),
        *(drop_neutral(*row) for row in _KEYWORDS),
        wrap(f"{_SOFTMAX}.forward", accept_no_offset, needed=lacks_parameter("softmax_offset"), when=on("<0.15")),
    ],
    covers=sorted({each for module, name, _ in _WORKING for each in names_in(module, name)}),
    refuses=[
        *sorted({each for module, name, _ in _REFUSING for each in names_in(module, name)}),
        *names_in("optimizer.muon", "get_megatron_muon_optimizer"),
        *(
            f"{target.removesuffix('.__init__')}({keyword})"
            for target, keywords, _ in _KEYWORDS
            for keyword in keywords
        ),
        f"{_SOFTMAX}.forward(softmax_offset)",
    ],
)
