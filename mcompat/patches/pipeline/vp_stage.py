"""From 0.13, layer placement takes the virtual pipeline stage as `vp_stage`; 0.11 and 0.12 read a global rank.

The stage predicates, the layer offset and count, the block specs and the model, block and layer constructors accept
`vp_stage`. The global rank is set for the length of the call and then put back, so the argument wins over a stale
global. A module keeps its stage as `.vp_stage`, and uses it for its checkpoint keys, for tying the embeddings and for
half-precision conversion. Calls without `vp_stage` read the global rank as before.

With no arguments, `is_pipeline_first_stage()`, `is_pipeline_last_stage()` and `is_rank_in_embedding_group()` ignore
the virtual stage from 0.13. They do so here from the moment that a module is built for another stage than the global
one, until the program sets the global rank. Who asks makes no difference. Megatron's schedule sets that rank for its
own use only: the forward step and the loss function that it calls get the program's answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, mentions, not_, replace, wrap
from mcompat.engine.overlay import Overlay, is_real_module
from mcompat.patches._declare import by_position, on
from mcompat.patches.pipeline import _targets as targets
from mcompat.patches.pipeline._global_rank import call, note_built, note_set, rank


def in_predicate(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import at_vp_stage

    def predicate(ignore_virtual: bool | None = None, vp_stage: int | None = None) -> Any:
        if ignore_virtual is None:
            ignore_virtual = vp_stage is not None or rank.stale
        if ignore_virtual or vp_stage is None:
            return original(ignore_virtual=ignore_virtual)
        with at_vp_stage(vp_stage):
            return original(ignore_virtual=False)

    return predicate


def in_function(position: int) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        from mcompat.patches.pipeline.impl.position import at_vp_stage

        def function(*args: Any, vp_stage: int | None = None, **kwargs: Any) -> Any:
            args, vp_stage = targets.take(args, position, vp_stage)
            with at_vp_stage(vp_stage, targets.config_in(args, kwargs)):
                return call(False, original, *args, **kwargs)

        return function

    return make


def _for_the_program(forward_step_func: Function) -> Function:
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        output, loss_func = call(True, forward_step_func, *args, **kwargs)
        return output, loss_func and functools.partial(call, True, loss_func)

    return forward_step


def in_schedule(original: Function) -> Function:
    def schedule(*args: Any, **kwargs: Any) -> Any:
        if not rank.stale:
            return original(*args, **kwargs)
        if args:
            args = (_for_the_program(args[0]), *args[1:])
        else:
            kwargs["forward_step_func"] = _for_the_program(kwargs["forward_step_func"])
        return call(False, original, *args, **kwargs)

    return schedule


def in_forward_step(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import at_vp_stage

    step = in_schedule(original)

    def forward_step(*args: Any, vp_stage: int | None = None, **kwargs: Any) -> Any:
        if vp_stage is None:
            return step(*args, **kwargs)
        with at_vp_stage(vp_stage):
            return step(*args, **kwargs)

    return forward_step


def asking_about_the_chunk(state: Any) -> Overlay:
    """For a module of Megatron's whose methods ask between calls of the program's own code."""

    def ask(name: str, ignore_virtual: bool = False, **kwargs: Any) -> Any:
        return getattr(state, name)(ignore_virtual=ignore_virtual, **kwargs)

    names = (target.partition(":")[2] for target in targets.PREDICATES)
    return Overlay(state, **{name: functools.partial(ask, name) for name in names})


def in_constructor(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import at_vp_stage, enclosing_stage

    def __init__(self: Any, *args: Any, vp_stage: int | None = None, **kwargs: Any) -> None:
        note_built(vp_stage)
        stage = enclosing_stage.get() if vp_stage is None else vp_stage
        # Before the original runs: a subclass's `_build_layers` reads it.
        if stage is not None or not hasattr(self, "vp_stage"):
            self.vp_stage = stage
        with at_vp_stage(vp_stage, targets.config_in(args, kwargs)):
            original(self, *args, **kwargs)

    return __init__


def at_own_stage(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import at_vp_stage

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        vp_stage = vars(self).get("vp_stage")
        if vp_stage is None:
            return original(self, *args, **kwargs)
        with at_vp_stage(vp_stage, self.config):
            return original(self, *args, **kwargs)

    return method


def inherit_stage(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.vp_stage = getattr(self.module, "vp_stage", None)

    return __init__


_FUNCTIONS = {
    targets.OFFSET: "<0.13",
    targets.COUNT: "<0.13",
    targets.DECODER_SPEC: "<0.13",
    targets.MTP_SPEC: ">=0.12,<0.13",
    targets.MTP_COUNT: ">=0.12,<0.13",
    targets.MTP_OFFSET: ">=0.12,<0.16",
    targets.HETEROGENEOUS_SPEC: ">=0.12,<0.15",
}
_CLASSES = {
    targets.GPT: "<0.13",
    targets.BERT: "<0.13",
    targets.BLOCK: "<0.13",
    targets.LAYER: "<0.13",
    f"{targets.MTP}:MultiTokenPredictionBlock": ">=0.12,<0.13",
    f"{targets.MTP}:MultiTokenPredictionLayer": ">=0.12,<0.13",
}
_FLOAT16 = "megatron.core.transformer.module:Float16Module"
_READ_THE_GLOBAL_RANK = [
    f"{targets.BLOCK}.sharded_state_dict",
    "megatron.core.models.common.language_module.language_module:LanguageModule.setup_embeddings_and_output_layer",
    f"{_FLOAT16}.forward",
]
_ASK_ABOUT_THE_CHUNK = [
    "megatron.core.models.bert.bert_model:parallel_state",
    "megatron.core.models.common.language_module.language_module:parallel_state",
    "megatron.core.transformer.module:parallel_state",
]
_OLD, _LACKS, _IGNORES = on("<0.13"), lacks_parameter("vp_stage"), not_(mentions("vp_stage"))

PATCH = Patch(
    id="vp-stage",
    symptom="TypeError: GPTModel.__init__() got an unexpected keyword argument 'vp_stage'",
    when=on(">=0.11,<0.16"),
    actions=[
        *(wrap(target, in_predicate, needed=_LACKS, when=_OLD) for target in targets.PREDICATES),
        *(
            wrap(t, in_function(targets.POSITION[t]), needed=_LACKS, when=on(range_))
            for t, range_ in _FUNCTIONS.items()
        ),
        *(wrap(f"{cls}.__init__", in_constructor, needed=_LACKS, when=on(range_)) for cls, range_ in _CLASSES.items()),
        *(wrap(target, at_own_stage, needed=_IGNORES, when=_OLD) for target in _READ_THE_GLOBAL_RANK),
        wrap(f"{_FLOAT16}.__init__", inherit_stage, needed=_IGNORES, when=_OLD),
        *(replace(target, asking_about_the_chunk, needed=is_real_module, when=_OLD) for target in _ASK_ABOUT_THE_CHUNK),
        wrap(targets.SET_RANK, note_set, needed=not_(mentions("warn")), when=_OLD),
        wrap(targets.INTERLEAVED, in_schedule, needed=mentions("set_virtual_pipeline_model_parallel_rank"), when=_OLD),
        wrap(targets.FORWARD_STEP, in_forward_step, needed=_LACKS, when=_OLD),
    ],
    covers=[
        *(f"{target}(vp_stage)" for target in (*targets.PREDICATES, *_FUNCTIONS, *_CLASSES, targets.FORWARD_STEP)),
        *(by_position(target, 1, "vp_stage") for target in targets.PREDICATES),
        *(by_position(target, targets.POSITION[target], "vp_stage") for target in _FUNCTIONS),
    ],
)
