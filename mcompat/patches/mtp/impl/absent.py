"""What the multi-token-prediction helpers do for a model that has no such layers."""

from __future__ import annotations

from typing import Any, ClassVar, NoReturn

from mcompat.engine import refuse


def get_mtp_num_layers_to_build(config: Any, vp_stage: int | None = None, pp_rank: int | None = None) -> int:
    if layers := getattr(config, "mtp_num_layers", None):
        refuse(f"Multi-token prediction (mtp_num_layers={layers})", since="0.12")
    return 0


def get_mtp_layer_offset(config: Any, vp_stage: int | None = None, pp_rank: int | None = None) -> int:
    return get_mtp_num_layers_to_build(config)


def get_gpt_mtp_block_spec(
    config: Any, spec: Any, use_transformer_engine: bool, vp_stage: int | None = None, pp_rank: int | None = None
) -> None:
    get_mtp_num_layers_to_build(config)


class MTPLossLoggingHelper:
    """Nothing can record a loss here, so there is never one to reduce or report."""

    tracker: ClassVar[dict[str, Any]] = {}

    @staticmethod
    def save_loss_to_tracker(*args: Any, **kwargs: Any) -> NoReturn:
        refuse("Multi-token prediction (MTPLossLoggingHelper.save_loss_to_tracker)", since="0.12")

    @staticmethod
    def track_mtp_metrics(*args: Any, **kwargs: Any) -> None:
        return None

    clean_loss_in_tracker = reduce_loss_in_tracker = track_mtp_metrics
