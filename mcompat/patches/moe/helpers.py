"""The helpers of `moe_utils`, in each release's form."""

from mcompat.engine import Patch, alias
from mcompat.patches._declare import Neutral, backport, drop_neutral, on

_MOE, _TRACKER = "transformer.moe.moe_utils", "get_moe_layer_wise_logging_tracker"
_METRICS = "megatron.core.transformer.moe.moe_utils:track_moe_metrics"
_METRICS_KEYWORDS = {
    "force_initialize": Neutral((False,), since="0.12"),
    "track_names": Neutral((None,), since="0.12"),
    "num_layers": Neutral((None,), since="0.12"),
    "moe_layer_freq": Neutral((None, 1), since="0.12"),
    "mtp_num_layers": Neutral((None, 0), since="0.13"),
    "num_moe_layers": Neutral((None,), since="0.20"),
}

PATCHES = [
    Patch(
        id="moe-helpers",
        symptom="ImportError: cannot import name 'get_tokens_per_expert_and_token_count'",
        doc="""`moe_utils.get_tokens_per_expert_and_token_count` exists from 0.16, and before 0.13
        `get_moe_layer_wise_logging_tracker` is in `parallel_state`. Both work in full from `moe_utils`.""",
        when=on(">=0.11,<0.16"),
        actions=[
            *backport(_MOE, "get_tokens_per_expert_and_token_count", "moe.counts"),
            alias(f"megatron.core.{_MOE}:{_TRACKER}", f"megatron.core.parallel_state:{_TRACKER}", when=on("<0.13")),
        ],
    ),
    Patch(
        id="moe-metrics-arguments",
        symptom="TypeError: track_moe_metrics() got an unexpected keyword argument 'mtp_num_layers'",
        doc="""`track_moe_metrics` gained keywords in 0.12, 0.13 and 0.20. Earlier releases accept them at the values
        that leave the reported average as it is, and refuse the rest.""",
        when=on(">=0.11,<0.20"),
        actions=[drop_neutral(_METRICS, _METRICS_KEYWORDS)],
        refuses=[f"{_METRICS}({keyword})" for keyword in _METRICS_KEYWORDS],
    ),
]
