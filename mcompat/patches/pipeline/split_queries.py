"""0.14 removed the `parallel_state` functions that locate the split between encoder and decoder stages.

No later release can have a split, so they answer as 0.13 does without one: no split rank, the decoder on every stage
and the encoder on the first.

It can go when no supported framework calls them.
"""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, on

PATCH = Patch(
    id="encoder-split-queries",
    symptom="AttributeError: module 'megatron.core.parallel_state' has no attribute 'is_inside_encoder'",
    when=on(">=0.14"),
    actions=backport(
        "parallel_state",
        "get_pipeline_model_parallel_split_rank get_pipeline_model_parallel_decoder_start is_inside_encoder"
        " is_inside_decoder is_pipeline_stage_before_split is_pipeline_stage_after_split is_pipeline_stage_at_split",
        "pipeline.unsplit",
    ),
)
