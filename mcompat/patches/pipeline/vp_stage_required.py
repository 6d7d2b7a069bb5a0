"""From 0.13, building a chunk of an interleaved pipeline without `vp_stage` stops at a bare assertion.

Guessing the stage could build the wrong layers, so the call still fails, with an error that names both remedies: pass
`vp_stage`, or turn on `global-virtual-rank` for a program that sets the global rank instead.

It can go together with `global-virtual-rank`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, refuse, wrap
from mcompat.patches.pipeline import _targets as targets

_REMEDY = (
    "pass vp_stage, or set MCOMPAT_ENABLE=global-virtual-rank if the program calls"
    " set_virtual_pipeline_model_parallel_rank instead"
)


def explain(original: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except AssertionError as error:
            if str(error).startswith("vp_stage must be"):
                refuse("Interleaved pipelining without vp_stage", until="0.12", why=_REMEDY)
            raise

    return function


PATCH = Patch(
    id="vp-stage-required",
    symptom="AssertionError: vp_stage must be passed if virtual pipeline is enabled",
    when={"megatron-core": ">=0.13"},
    actions=[wrap(target, explain, needed=has_parameter("vp_stage")) for target in (targets.OFFSET, targets.COUNT)],
)
