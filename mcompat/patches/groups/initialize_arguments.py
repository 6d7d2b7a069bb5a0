"""`initialize_model_parallel` lost the encoder-decoder arguments in 0.14, and most releases add or remove others.

Every keyword of 0.11 to 0.21 is accepted on every release, at the value that turns its feature off: for example
`pipeline_model_parallel_split_rank=None`, which verl 0.5 passes, or `dynamic_context_parallel=False`. Any other value
is refused. `create_gloo_process_groups=False` is accepted on 0.11, which makes those groups anyway and leaves them
idle. Positional arguments are not translated; only the first three are the same on all releases.

It can go when the supported releases agree on the signature.
"""

from mcompat.engine import Patch
from mcompat.patches._declare import Neutral, drop_neutral, on

_TARGET = "megatron.core.parallel_state:initialize_model_parallel"
_KEYWORDS = {
    "pipeline_model_parallel_split_rank": Neutral((None,), until="0.13"),
    "encoder_tensor_model_parallel_size": Neutral((0, None), until="0.13"),
    "encoder_pipeline_model_parallel_size": Neutral((0, None), until="0.13"),
    "pipeline_model_parallel_comm_backend": Neutral((None, "nccl"), since="0.12"),
    "create_gloo_process_groups": Neutral((True, False), since="0.12"),
    "high_priority_stream_groups": Neutral((None, [], ()), since="0.13"),
    "sharp_enabled_group": Neutral((None,), since="0.14"),
    "hybrid_context_parallel": Neutral((False,), since="0.16", until="0.20"),
    "create_all_gather_group": Neutral((False,), since="0.16", until="0.17"),
    "rank_offset": Neutral((0,), since="0.17"),
    "local_world_size": Neutral((None,), since="0.17"),
    "gtp_remat_size": Neutral((1,), since="0.19"),
    "expert_gtp_remat_size": Neutral((1,), since="0.19"),
    "dynamic_context_parallel": Neutral((False,), since="0.20"),
    "min_dynamic_context_parallel_size": Neutral((1,), since="0.20"),
    "gtp_remat_num_sequence_shards": Neutral((1,), since="0.20"),
    "expert_num_distributed_optimizer_instances": Neutral((None,), since="0.21"),
    "create_separate_param_all_gather_groups": Neutral((False,), since="0.21"),
}

PATCH = Patch(
    id="initialize-arguments",
    symptom=(
        "TypeError: initialize_model_parallel() got an unexpected keyword argument 'pipeline_model_parallel_split_rank'"
    ),
    when=on(">=0.11"),
    actions=[drop_neutral(_TARGET, _KEYWORDS)],
    refuses=[f"{_TARGET}({keyword})" for keyword in _KEYWORDS],
)
