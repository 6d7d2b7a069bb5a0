"""From 0.18, `rampup_batch_size` is accepted and ignored, so training starts at the full batch size.

The micro-batch calculator follows the ramp, as on 0.17, and `RampupBatchsizeNumMicroBatchesCalculator` is back. Beside
`step_batch_size_schedule`, which replaces it, the ramp is an error. The patch can go when Megatron drops the argument.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, alias, corrected, has_parameter, signature_of, wrap
from mcompat.errors import UsageError

ID = "rampup-batch-size"
NAME = "rampup_batch_size"
_MODULE = "megatron.core.num_microbatches_calculator"


def follow_the_ramp(original: Function) -> Function:
    signature = signature_of(original)

    def configure(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        if given.get(NAME) is None:
            return original(*args, **kwargs)
        if given.get("step_batch_size_schedule") is not None:
            raise UsageError(f"{NAME} and step_batch_size_schedule both set the batch size; pass one of them")
        from megatron.core import num_microbatches_calculator as module

        from mcompat.patches.pipeline.impl.ramp import Ramp

        full, micro, replicas = (given[f"{name}_size"] for name in ("global_batch", "micro_batch", "data_parallel"))
        try:
            start, increment, samples = map(int, given[NAME])
        except (TypeError, ValueError):
            raise UsageError(
                f"{NAME} takes a start, an increment and a number of samples, not {given[NAME]!r}"
            ) from None
        rounds = given.get("decrease_batch_size_if_needed", False)
        ramp = Ramp(full, micro, replicas, rounds, given["rank"], start, increment, samples)
        given[NAME] = None
        result = original(*call.args, **call.kwargs)
        module._GLOBAL_NUM_MICROBATCHES_CALCULATOR = ramp
        corrected(ID, f"{NAME} would be ignored")
        return result

    return configure


PATCH = Patch(
    id=ID,
    symptom=f"{NAME} is deprecated and will be removed in a future release",
    when={"megatron-core": ">=0.18"},
    kind="correction",
    actions=[
        *(
            wrap(f"{_MODULE}:{verb}_num_microbatches_calculator", follow_the_ramp, needed=has_parameter(NAME))
            for verb in ("init", "reconfigure")
        ),
        alias(f"{_MODULE}:RampupBatchsizeNumMicroBatchesCalculator", "mcompat.patches.pipeline.impl.ramp:Ramp"),
    ],
)
