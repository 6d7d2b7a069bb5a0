"""From 0.15, layer placement takes `pp_rank`, to ask about another pipeline rank; earlier releases know only their own.

The layer offset and count, the block specs and the layout's methods accept `pp_rank`. The global pipeline rank is set
for the length of the call and then put back, so no process group is needed.

Releases that have the keyword still answer for their own rank in some cases, with no error: whenever the config has a
`pipeline_model_parallel_layout`, and for multi-token prediction on 0.16 to 0.19. There the argument is honoured too.

It can go when every supported release passes `pp_rank` on to the layout.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, Patch, corrected, has_parameter, lacks_parameter, signature_of, wrap
from mcompat.engine.patch import Probe
from mcompat.patches._declare import by_position
from mcompat.patches.pipeline import _targets as targets


def honour(position: int) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        from mcompat.patches.pipeline.impl.position import at_pp_rank

        native = "pp_rank" in signature_of(original).parameters

        def function(*args: Any, pp_rank: int | None = None, **kwargs: Any) -> Any:
            args, pp_rank = targets.take(args, position, pp_rank)
            if pp_rank is None:
                return original(*args, **kwargs)
            if native:
                kwargs["pp_rank"] = pp_rank
            with at_pp_rank(pp_rank, targets.config_in(args, kwargs)):
                answer = original(*args, **kwargs)
            # Without a process group the release's own answer may be an error, and no number.
            with contextlib.suppress(AssertionError):
                if native and original(*args, **kwargs) != answer:
                    corrected(PATCH.id, f"{original.__name__} would ignore pp_rank and answer for this rank")
            return answer

        return function

    return make


_LAYOUT = "megatron.core.transformer.pipeline_parallel_layer_layout:PipelineParallelLayerLayout"
_LAYOUT_METHODS = [f"{_LAYOUT}.{name}" for name in ("get_layer_id_list", "get_layer_offset", "get_num_layers_to_build")]
_POSITION = {**targets.POSITION, **dict.fromkeys(_LAYOUT_METHODS, 2)}
_LACKING = {
    targets.DECODER_SPEC: "<0.15",
    targets.MTP_SPEC: ">=0.12,<0.15",
    targets.MTP_BACKEND_SPEC: ">=0.13,<0.15",
    targets.HETEROGENEOUS_SPEC: ">=0.12,<0.15",
    targets.MTP_OFFSET: ">=0.12,<0.20",
    **dict.fromkeys(_LAYOUT_METHODS, ">=0.13,<0.15"),
}
# No probe can see that a function drops its argument, and honouring it twice changes nothing.
_LACKING_OR_DROPPING = {
    targets.OFFSET: "",
    targets.COUNT: "",
    targets.MTP_COUNT: ">=0.12,<0.20",
}


def _wrap(target: str, range_: str, **probe: Probe) -> Action:
    return wrap(target, honour(_POSITION[target] + 1), when={"megatron-core": range_}, **probe)


PATCH = Patch(
    id="pp-rank",
    symptom="TypeError: get_transformer_layer_offset() got an unexpected keyword argument 'pp_rank'",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        *(_wrap(target, range_, confirm=has_parameter("config")) for target, range_ in _LACKING_OR_DROPPING.items()),
        *(_wrap(target, range_, needed=lacks_parameter("pp_rank")) for target, range_ in _LACKING.items()),
    ],
    covers=[
        *(f"{target}(pp_rank)" for target in (*_LACKING_OR_DROPPING, *_LACKING)),
        *(by_position(target, position + 1, "pp_rank") for target, position in targets.POSITION.items()),
        *(by_position(target, 2, "pp_rank") for target in _LAYOUT_METHODS),
    ],
)
