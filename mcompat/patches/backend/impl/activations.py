"""The activation modules of `use_te_activation_func`. TransformerEngine's GELU is the tanh approximation."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.nn.functional import gelu, relu, silu

from mcompat.patches.backend.impl.base import Stateless, refuse_set

_gelu = partial(gelu, approximate="tanh")


class Activation(Stateless):
    def __init__(self, function: Any, gated: bool, **others: Any) -> None:
        refuse_set(others)
        super().__init__()
        self.function, self.gated = function, gated

    def forward(self, hidden: Any) -> Any:
        if not self.gated:
            return self.function(hidden)
        gate, linear = hidden.chunk(2, -1)
        return self.function(gate) * linear


BY_NAME = {
    name: partial(Activation, function, gated)
    for function, names in ((_gelu, ("GELU", "GEGLU")), (relu, ("ReLU", "ReGLU")), (silu, ("SiLU", "SwiGLU")))
    for name, gated in zip(names, (False, True), strict=True)
}
