"""With `gradient_accumulation_fusion`, Megatron's own linear layers need a CUDA extension from apex.

Every GPT model has one such layer, its output layer, even when TransformerEngine provides the rest. Where the
extension is absent, those layers warn and run unfused, giving the gradients of `gradient_accumulation_fusion=False`.
The config is left alone, so TransformerEngine's layers still fuse. `defer_embedding_wgrad_compute` cannot work
without the extension and is refused.

It can go when Megatron falls back by itself.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

from mcompat.engine import Function, Patch, mentions, refuse, wrap
from mcompat.errors import MCompatWarning

_LAYERS = "megatron.core.tensor_parallel.layers"
_AVAILABLE = "_grad_accum_fusion_available"


def run_unfused(original: Function) -> Function:
    layers = vars(sys.modules[_LAYERS])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        config: Any = kwargs.get("config")
        if layers[_AVAILABLE] or not getattr(config, "gradient_accumulation_fusion", False):
            original(self, *args, **kwargs)
            return
        if config.defer_embedding_wgrad_compute:
            refuse("defer_embedding_wgrad_compute", why="it needs apex's fused_weight_gradient_mlp_cuda extension")
        layers[_AVAILABLE] = True  # past the constructor's check
        try:
            original(self, *args, **kwargs)
        finally:
            layers[_AVAILABLE] = False
        self.gradient_accumulation_fusion = False
        message = "apex's fused_weight_gradient_mlp_cuda is not installed; Megatron's own linear layers run unfused"
        warnings.warn(message, MCompatWarning, stacklevel=1)

    return __init__


def lacks_extension(constructor: Function) -> bool:
    return not getattr(sys.modules[_LAYERS], _AVAILABLE) and mentions("gradient_accumulation_fusion")(constructor)


PATCH = Patch(
    id="without-apex-fusion",
    symptom="RuntimeError: ColumnParallelLinear was called with gradient_accumulation_fusion set to True but ...",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"{_LAYERS}:{name}.__init__", run_unfused, needed=lacks_extension)
        for name in ("ColumnParallelLinear", "RowParallelLinear")
    ],
)
