"""Helpers that ask about a pipeline stage."""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, backported_module, on

_STAGE_HELPERS = "is_vp_first_stage is_vp_last_stage is_pp_first_stage is_pp_last_stage"

PATCHES = [
    Patch(
        id="stage-helpers",
        symptom="ImportError: cannot import name 'is_vp_first_stage' from 'megatron.core.pipeline_parallel.utils'",
        doc="""`is_vp_first_stage`, `is_vp_last_stage`, `is_pp_first_stage` and `is_pp_last_stage` are in
        `pipeline_parallel.utils` from 0.14, and `schedules.get_schedule_table` exists from 0.12. They are added in
        full.""",
        when=on(">=0.11,<0.14"),
        actions=[
            backported_module("pipeline_parallel.utils", {"pipeline.stages": _STAGE_HELPERS}, "<0.13"),
            *backport("pipeline_parallel.utils", _STAGE_HELPERS, "pipeline.stages", ">=0.13"),
            *backport("pipeline_parallel.schedules", "get_schedule_table", "pipeline.stages", "<0.12"),
        ],
    ),
]
