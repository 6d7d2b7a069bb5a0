"""On 0.11, sequential experts must be as wide as the dense MLP.

The patch builds them with `moe_ffn_hidden_size`, as 0.12 does.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap


def use_expert_width(original: Function) -> Function:
    def __init__(self: Any, num_local_experts: int, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.moe_ffn_hidden_size != config.ffn_hidden_size:
            config = copy.copy(config)
            config.ffn_hidden_size = config.moe_ffn_hidden_size
        original(self, num_local_experts, config, *args, **kwargs)

    return __init__


PATCH = Patch(
    id="sequential-expert-width",
    symptom="AssertionError: Please use GroupedMLP or TEGroupedMLP when moe_ffn_hidden_size is different",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[
        wrap(
            "megatron.core.transformer.moe.experts:SequentialMLP.__init__",
            use_expert_width,
            needed=not_(mentions("deepcopy")),
        )
    ],
)
