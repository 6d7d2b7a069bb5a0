"""Run interleaved pipelining from code written for 0.12, such as verl 0.5, on 0.13 and later. Opt-in.

Such code calls `set_virtual_pipeline_model_parallel_rank` and never passes `vp_stage`. With this patch:

- layer placement and the model, block and layer constructors take a missing `vp_stage` from the global rank;
- `is_pipeline_first_stage()`, `is_pipeline_last_stage()` and `is_rank_in_embedding_group()` again consider the global
  rank by default, whoever asks. They stop doing so when a module is built for another stage than the global one, as
  `megatron.training` and megatron-bridge do, until the rank is next set;
- the schedule sets the global rank while it runs a chunk's forward step and loss function.

It is off by default because code written for 0.13 makes the same no-argument calls and expects the other answer.
It can go when no supported framework relies on the global rank.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap
from mcompat.patches.attention._shared import Argument
from mcompat.patches.pipeline import _targets as targets
from mcompat.patches.pipeline._global_rank import note_built, note_set, rank


def in_predicate(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import parallel_state

    def predicate(ignore_virtual: bool | None = None, vp_stage: int | None = None) -> Any:
        if ignore_virtual is None:
            ignore_virtual = vp_stage is not None or rank.stale
        if vp_stage is None:
            vp_stage = parallel_state().get_virtual_pipeline_model_parallel_rank()
        return original(ignore_virtual=ignore_virtual, vp_stage=vp_stage)

    return predicate


def fill_stage(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import parallel_state

    names = list(signature_of(original).parameters)
    config_at, stage_at = names.index("config"), names.index("vp_stage")

    def function(*args: Any, **kwargs: Any) -> Any:
        config = args[config_at] if len(args) > config_at else kwargs.get("config")
        if getattr(config, "virtual_pipeline_model_parallel_size", None) is not None:
            stage = parallel_state().get_virtual_pipeline_model_parallel_rank()
            if len(args) > stage_at and args[stage_at] is None:
                args = (*args[:stage_at], stage, *args[stage_at + 1 :])
            elif len(args) <= stage_at and kwargs.get("vp_stage") is None:
                kwargs["vp_stage"] = stage
        return original(*args, **kwargs)

    return function


def in_constructor(original: Function) -> Function:
    filled, stage = fill_stage(original), Argument(original, "vp_stage")

    def __init__(*args: Any, **kwargs: Any) -> None:
        note_built(stage.get(args, kwargs))
        filled(*args, **kwargs)

    return __init__


def publish_stage(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import at_vp_stage

    def forward_step(*args: Any, **kwargs: Any) -> Any:
        with at_vp_stage(kwargs.get("vp_stage")):
            return original(*args, **kwargs)

    return forward_step


_FILLED = (targets.OFFSET, targets.COUNT, targets.DECODER_SPEC, targets.MTP_SPEC, targets.MTP_COUNT)
_CLASSES = (targets.GPT, targets.BERT, targets.BLOCK, targets.LAYER)
_TAKES_STAGE = has_parameter("vp_stage")

PATCH = Patch(
    id="global-virtual-rank",
    symptom="AssertionError: vp_stage must be provided if virtual pipeline model parallel size is set",
    when={"megatron-core": ">=0.13"},
    opt_in=True,
    actions=[
        *(wrap(target, in_predicate, needed=_TAKES_STAGE) for target in targets.PREDICATES),
        *(wrap(target, fill_stage, needed=_TAKES_STAGE) for target in _FILLED),
        *(wrap(f"{cls}.__init__", in_constructor, needed=_TAKES_STAGE) for cls in _CLASSES),
        wrap(targets.SET_RANK, note_set, confirm=has_parameter("rank")),
        wrap(targets.FORWARD_STEP, publish_stage, needed=_TAKES_STAGE),
    ],
)
