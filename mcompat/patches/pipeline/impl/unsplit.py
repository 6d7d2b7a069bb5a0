"""The encoder-decoder queries of `parallel_state`, for a pipeline that has no split rank and no encoder stages."""

from __future__ import annotations

from mcompat.patches.pipeline.impl.position import parallel_state


def get_pipeline_model_parallel_split_rank() -> None:
    return None


def get_pipeline_model_parallel_decoder_start() -> None:
    return None


def is_inside_encoder(rank: int | None = None) -> bool:
    """With no stages of its own, the encoder shares the first one with the decoder."""
    state = parallel_state()
    if state.get_pipeline_model_parallel_world_size() == 1:
        return True
    return bool((state.get_pipeline_model_parallel_rank() if rank is None else rank) == 0)


def is_inside_decoder(rank: int | None = None) -> bool:
    return True


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    return True


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    return True


def is_pipeline_stage_at_split() -> bool:
    return True
