"""From 0.16 the optimizer factory takes `config_overrides` in place of its conditions.

`get_megatron_optimizer`, `_get_param_groups_and_buffers` and `_get_param_groups` take `no_weight_decay_cond`,
`scale_lr_cond`, `lr_mult` and `default_skip_embedding_weight_decay` again, by keyword or in their old positions, and
make the groups that 0.15 made. The scheduler of 0.16 ignores a group's `lr_mult`, so it is made to apply the
multipliers that were asked for this way, and no others. Conditions and `config_overrides` in one call are an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, mentions, not_, wrap
from mcompat.errors import UsageError
from mcompat.patches._declare import by_position

MODULE = "megatron.core.optimizer"
CONDITIONS = ("no_weight_decay_cond", "scale_lr_cond", "lr_mult")
SKIP_EMBEDDINGS = "default_skip_embedding_weight_decay"
RATES = ("lr", "min_lr", "decoupled_lr", "decoupled_min_lr")

# Each function's parameters on 0.15.
OLD_PARAMETERS = {
    "get_megatron_optimizer": (
        *("config", "model_chunks", *CONDITIONS, "use_gloo_process_groups", SKIP_EMBEDDINGS, "pg_collection"),
    ),
    "_get_param_groups_and_buffers": (
        *("model_chunks", "model_chunk_offset", "config", *CONDITIONS, "filter_fn", "buffer_name", SKIP_EMBEDDINGS),
    ),
    "_get_param_groups": ("model_chunks", *CONDITIONS, *RATES, SKIP_EMBEDDINGS),
}

# Kept here and not in the groups, which a checkpoint from an older release replaces when it is loaded.
multipliers: set[float] = set()


def is_old_call(parameters: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not kwargs.keys().isdisjoint((*CONDITIONS, SKIP_EMBEDDINGS)):
        return True
    values = dict(zip(parameters, args, strict=False))
    if isinstance(values.get("lr_mult"), (int, float)):
        return True
    # The new `_get_param_groups_and_buffers` has its `filter_fn` in the place of the second condition.
    second = None if "filter_fn" in parameters else values.get("scale_lr_cond")
    return callable(values.get("no_weight_decay_cond")) or callable(second)


def translate(values: dict[str, Any]) -> None:
    from megatron.core.optimizer import OptimizerConfig, get_standard_config_overrides

    from mcompat.patches.optimizer.impl.param_groups import overrides_for

    no_decay, scale_lr, lr_mult = (values.pop(name, None) for name in CONDITIONS)
    lr_mult = 1.0 if lr_mult is None or scale_lr is None else lr_mult
    skip_embeddings = values.pop(SKIP_EMBEDDINGS, False)
    if "config" not in values:
        values["config"] = OptimizerConfig(**{name: values.pop(name) for name in RATES})
    config = values["config"]
    neutral = no_decay is None and lr_mult == 1.0 and not skip_embeddings
    if values.get("config_overrides") is not None:
        if not neutral:
            raise UsageError("pass either config_overrides or no_weight_decay_cond and scale_lr_cond, not both")
    elif neutral and config.decoupled_lr is None:
        # Spelled out, because from 0.18 the private functions take None to mean that biases and norms decay too.
        values["config_overrides"] = get_standard_config_overrides(config)
    else:
        values["config_overrides"] = overrides_for(config, no_decay, scale_lr, lr_mult, skip_embeddings)
        multipliers.update({lr_mult} - {1.0})


def accept_conditions(parameters: Sequence[str]) -> Function:
    def make(original: Function) -> Function:
        def factory(*args: Any, **kwargs: Any) -> Any:
            if not is_old_call(parameters, args, kwargs):
                return original(*args, **kwargs)
            values = dict(**dict(zip(parameters[: len(args)], args, strict=True)), **kwargs)
            translate(values)
            return original(**values)

        return factory

    return make


def apply_multipliers(original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        for group in self.optimizer.param_groups if multipliers else ():
            if group.get("lr_mult") in multipliers:
                rate = self.get_lr(group) * group["lr_mult"]
                # A CUDA graph holds the rate's tensor.
                group["lr"] = group["lr"].fill_(rate) if hasattr(group["lr"], "fill_") else rate
        return result

    return step


PATCH = Patch(
    id="optimizer-conditions",
    symptom="TypeError: get_megatron_optimizer() got an unexpected keyword argument 'no_weight_decay_cond'",
    when={"megatron-core": ">=0.16"},
    actions=[
        *(
            wrap(f"{MODULE}:{name}", accept_conditions(parameters), needed=lacks_parameter("no_weight_decay_cond"))
            for name, parameters in OLD_PARAMETERS.items()
        ),
        wrap(
            "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.step",
            apply_multipliers,
            needed=not_(mentions("lr_mult")),
        ),
    ],
    covers=[
        *(f"{MODULE}:{name}({keyword})" for name in OLD_PARAMETERS for keyword in (*CONDITIONS, SKIP_EMBEDDINGS)),
        *(f"{MODULE}:_get_param_groups({keyword})" for keyword in RATES),
        *(by_position(f"{MODULE}:{name}", 1, *parameters[1:]) for name, parameters in OLD_PARAMETERS.items()),
    ],
)
