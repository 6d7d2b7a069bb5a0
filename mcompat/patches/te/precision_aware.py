"""The precision-aware optimizer does what its config says."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.engine.fields import Field, add_fields
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument

_FACTORY = "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups"
_CONFIG = "megatron.core.optimizer.optimizer_config:OptimizerConfig"
_STEPS, _REMAINDERS = "precision-aware-steps", "store_param_remainders"


def agree_on_gradients(original: Function) -> Function:
    configuration = Argument(original, "config")

    def make_optimizer(*args: Any, **kwargs: Any) -> Any:
        import torch

        config = configuration.get(args, kwargs)
        decoupled = config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 and not config.optimizer_cpu_offload
        if not decoupled or config.main_params_dtype != torch.float32 or config.fp8_recipe == "delayed":
            return original(*args, **kwargs)
        corrected(_STEPS, "the precision-aware optimizer would find no gradients, and change no weight")
        with attribute(config, "fp8_recipe", "delayed"):  # the only recipe for which it builds the right Adam
            return original(*args, **kwargs)

    return make_optimizer


def keep_whole_weights(original: Function) -> Function:
    configuration = Argument(original, "config")

    def make_optimizer(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        wanted = getattr(configuration.get(args, kwargs), _REMAINDERS, True)
        if not wanted and getattr(made.optimizer, _REMAINDERS, False):
            setattr(made.optimizer, _REMAINDERS, False)  # in time: TransformerEngine makes its state at the first step
        return made

    return make_optimizer


PATCHES = (
    Patch(
        id=_STEPS,
        symptom="With use_precision_aware_optimizer=True the loss never changes",
        doc="""On 0.13 the precision-aware optimizer trains. Without `fp8_recipe="delayed"`, that release hands over
        gradients in one attribute and builds an Adam that looks in another, so every step does nothing. The patch has
        it build the Adam that 0.14 does.""",
        when={"megatron-core": ">=0.13,<0.14"},
        kind="correction",
        actions=[wrap(_FACTORY, agree_on_gradients, needed=mentions("fp8_recipe"))],
    ),
    Patch(
        id="store-param-remainders",
        symptom=f"TypeError: OptimizerConfig.__init__() got an unexpected keyword argument '{_REMAINDERS}'",
        doc="""`OptimizerConfig` takes `store_param_remainders` from 0.13. Before, the precision-aware optimizer always
        keeps just the low half of each master weight. With False it now keeps whole fp32 weights, as on later
        releases.""",
        when={"megatron-core": ">=0.11,<0.13"},
        actions=[
            add_fields(_CONFIG, lambda: [Field(_REMAINDERS, True)]),
            wrap(_FACTORY, keep_whole_weights, needed=mentions(_REMAINDERS)),
        ],
        covers=[f"{_CONFIG}({_REMAINDERS})"],
    ),
)
