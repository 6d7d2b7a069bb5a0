"""Functions that gained or lost an argument which, at its usual value, changes nothing."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, signature_of, wrap
from mcompat.patches.moved._declare import Neutral, drop_neutral, on

_METRICS = "megatron.core.transformer.moe.moe_utils:track_moe_metrics"
_METRICS_KEYWORDS = {
    "force_initialize": Neutral((False,), since="0.12"),
    "track_names": Neutral((None,), since="0.12"),
    "num_layers": Neutral((None,), since="0.12"),
    "moe_layer_freq": Neutral((None, 1), since="0.12"),
    "mtp_num_layers": Neutral((None, 0), since="0.13"),
    "num_moe_layers": Neutral((None,), since="0.20"),
}
_MAIN_GRAD = "megatron.core.distributed.finalize_model_grads:_get_main_grad_attr"
_SAVE_STRATEGY = "megatron.core.dist_checkpointing.serialization:get_default_save_sharded_strategy"


def drop_fsdp_flag(original: Function) -> Function:
    # Not in the signature: slime counts the parameters.
    def _get_main_grad_attr(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("use_custom_fsdp", None)
        kwargs.pop("use_megatron_fsdp", None)
        return original(*args[:1], **kwargs)

    return _get_main_grad_attr


def drop_version(original: Function) -> Function:
    def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> Any:
        if version != 1:
            refuse(f"get_default_save_sharded_strategy(version={version!r})", why="every release writes version 1")
        return original(backend)

    return get_default_save_sharded_strategy


def _takes_one_argument(function: Function) -> bool:
    return len(signature_of(function).parameters) == 1


PATCHES = [
    Patch(
        id="moe-metrics-arguments",
        symptom="TypeError: track_moe_metrics() got an unexpected keyword argument 'mtp_num_layers'",
        doc="""`track_moe_metrics` gained keywords in 0.12, 0.13 and 0.20. Earlier releases accept them at the values
        that leave the reported average as it is, and refuse the rest. It can go when 0.19 is no longer supported.""",
        when=on(">=0.11,<0.20"),
        actions=[drop_neutral(_METRICS, _METRICS_KEYWORDS)],
        refuses=[f"{_METRICS}({keyword})" for keyword in _METRICS_KEYWORDS],
    ),
    Patch(
        id="main-grad-attr-flag",
        symptom="TypeError: _get_main_grad_attr() takes 1 positional argument but 2 were given",
        doc="""0.15 removed the FSDP flag of `_get_main_grad_attr`. It is dropped: since 0.14, FSDP keeps gradients
        under the same attribute as DDP. It can go when no supported framework passes the flag.""",
        when=on(">=0.15"),
        actions=[wrap(_MAIN_GRAD, drop_fsdp_flag, needed=_takes_one_argument)],
        covers=[f"{_MAIN_GRAD}(use_custom_fsdp)", f"{_MAIN_GRAD}(use_megatron_fsdp)"],
    ),
    Patch(
        id="save-strategy-version",
        symptom="TypeError: get_default_save_sharded_strategy() got an unexpected keyword argument 'version'",
        doc="""0.19 removed `version` from `get_default_save_sharded_strategy`. 1, the only version, is accepted and
        any other is refused. It can go when no supported framework passes it.""",
        when=on(">=0.19"),
        actions=[wrap(_SAVE_STRATEGY, drop_version, needed=lacks_parameter("version"))],
        refuses=[f"{_SAVE_STRATEGY}(version)"],
    ),
]
