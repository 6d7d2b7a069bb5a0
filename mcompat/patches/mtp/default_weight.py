"""On 0.12 to 0.15, `mtp_loss_scaling_factor` defaults to None, with which the first forward pass raises.

It becomes 0.1, the default from 0.16. The patch can go when that is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.mtp._targets import BLOCK


def fill_in(original: Function) -> Function:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.mtp_loss_scaling_factor is None:
            config.mtp_loss_scaling_factor = 0.1
        original(self, config, *args, **kwargs)

    return __init__


PATCH = Patch(
    id="mtp-default-weight",
    symptom="TypeError: unsupported operand type(s) for /: 'NoneType' and 'int'",
    when={"megatron-core": ">=0.12,<0.16"},
    actions=[wrap(f"{BLOCK}.__init__", fill_in, needed=mentions("mtp_loss_scaling_factor"))],
)
