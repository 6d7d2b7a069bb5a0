"""Where a stage lies in the pipeline, and the order of the interleaved schedule."""

from __future__ import annotations

from typing import Any

from mcompat.errors import UsageError
from mcompat.patches.groups.impl.helpers import get_pg_rank, get_pg_size


def _is_interleaved(vp_stage: int | None, vp_size: int | None) -> bool:
    if (vp_size or 1) > 1:
        return True
    if vp_stage:
        raise UsageError(f"vp_stage={vp_stage} needs virtual pipeline stages, but vp_size is {vp_size}")
    return False


def is_vp_first_stage(vp_stage: int | None, vp_size: int | None) -> bool:
    return not _is_interleaved(vp_stage, vp_size) or vp_stage == 0


def is_vp_last_stage(vp_stage: int | None, vp_size: int | None) -> bool:
    return not _is_interleaved(vp_stage, vp_size) or vp_stage == (vp_size or 1) - 1


def is_pp_first_stage(pp_group: Any) -> bool:
    return get_pg_rank(pp_group) == 0


def is_pp_last_stage(pp_group: Any) -> bool:
    return get_pg_rank(pp_group) + 1 == get_pg_size(pp_group)


def get_schedule_table(
    num_microbatches: int, num_model_chunks: int, microbatch_group_size_per_vp_stage: int
) -> list[tuple[int, int]]:
    """(microbatch, chunk) pairs in the order of the interleaved schedule: by group, then chunk, then microbatch."""
    pairs = [(microbatch, chunk) for chunk in range(num_model_chunks) for microbatch in range(num_microbatches)]
    return sorted(pairs, key=lambda pair: pair[0] // microbatch_group_size_per_vp_stage)
