"""Through 0.5 the optimizer was called as `step(args, timers)`; now `step()` takes nothing.

The patch accepts both. The step uses `timers`, real or fake, in place of `config.timers`, and None leaves the
config's own. Of `args` the old step read only `barrier_with_L1_time`, a timing option, which now comes from the
optimizer's config. The patch can go when no caller uses the old form.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mcompat.engine import Function, Patch, signature_of, wrap

OPTIMIZERS = "megatron.core.optimizer"
STEPS = {
    f"{OPTIMIZERS}.optimizer:MixedPrecisionOptimizer.step": "",
    f"{OPTIMIZERS}.optimizer:FP32Optimizer.step": "",
    f"{OPTIMIZERS}.optimizer:ChainedOptimizer.step": "",
    f"{OPTIMIZERS}.layer_wise_optimizer:LayerWiseDistributedOptimizer.step": ">=0.16",
}


def _configs(optimizer: Any) -> Iterator[Any]:
    for member in getattr(optimizer, "chained_optimizers", ()):
        yield from _configs(member)
    if getattr(optimizer, "config", None) is not None:
        yield optimizer.config


def takes_only_self(step: Function) -> bool:
    return len(signature_of(step).parameters) == 1


def accept_args_and_timers(original: Function) -> Function:
    def step(self: Any, args: Any = None, timers: Any = None) -> Any:
        if timers is None:
            return original(self)
        previous = [(config, config.timers) for config in _configs(self)]
        for config, _ in previous:
            config.timers = timers
        try:
            return original(self)
        finally:
            for config, own_timers in previous:
                config.timers = own_timers

    return step


PATCH = Patch(
    id="optimizer-step-timers",
    symptom="TypeError: step() takes 1 positional argument but 3 were given",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(target, accept_args_and_timers, needed=takes_only_self, when={"megatron-core": releases})
        for target, releases in STEPS.items()
    ],
    covers=[f"{target}({keyword})" for target in STEPS for keyword in ("args", "timers")],
)
