"""Without TransformerEngine or apex, the norm refuses sequence parallelism and two kernel options.

A norm works token by token, so all that sequence parallelism needs is a mark on its parameters, which makes Megatron
sum their gradients over the tensor-parallel ranks. `persist_layer_norm` and `memory_efficient_layer_norm` choose
among apex's kernels for the same function, so torch's kernel serves for both. `layernorm_zero_centered_gamma` changes
the function and is still refused. The patch can go when Megatron drops these assertions.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

_OPTIONS = ("sequence_parallel", "persist_layer_norm", "memory_efficient_layer_norm")


def allow_options(original: Function) -> Function:
    def __new__(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(getattr(config, option) for option in _OPTIONS):
            return original(cls, config, *args, **kwargs)
        plain = copy.copy(config)
        vars(plain).update(dict.fromkeys(_OPTIONS, False))
        norm = original(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    return __new__


PATCH = Patch(
    id="torch-norm-sequence-parallel",
    symptom="AssertionError: sequence parallel not supported by torch LayerNorm",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            f"megatron.core.{module}:WrappedTorchNorm.__new__",
            allow_options,
            needed=mentions("sequence parallel not supported by torch LayerNorm"),
            when={"megatron-core": releases},
        )
        for module, releases in (("transformer.torch_norm", "<0.21"), ("ops.norm.torch_norm", ">=0.21"))
    ],
)
