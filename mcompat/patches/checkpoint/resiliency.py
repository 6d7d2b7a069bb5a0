"""0.17 to 0.19 cannot be imported beside a nvidia-resiliency-ext older than 0.6, nor save asynchronously without one.

An old package now counts as absent, as it does from 0.20. Without a usable one, an asynchronous save warns and uses
Megatron's own writer, which writes the same files and which these releases use for every synchronous save.

It can go when 0.19 is no longer supported.
"""

from __future__ import annotations

import warnings
from typing import Any

from mcompat.engine import Function, Patch, always, wrap
from mcompat.errors import MCompatWarning

_STRATEGIES = "megatron.core.dist_checkpointing.strategies"


def old_is_absent(original: Function) -> Function:
    def has_nvrx_async_support() -> Any:
        try:
            return original()
        except (AssertionError, AttributeError):  # too old, or so old that it has no `__version__`
            return False

    return has_nvrx_async_support


def fall_back(original: Function) -> Function:
    def get_async_strategy(async_strategy: str = "nvrx", module: str | None = None) -> Any:
        from megatron.core.dist_checkpointing.strategies.nvrx import has_nvrx_async_support

        if async_strategy == "nvrx" and not has_nvrx_async_support():
            message = "no usable nvidia-resiliency-ext is installed; saving with Megatron's own asynchronous writer"
            warnings.warn(message, MCompatWarning, stacklevel=2)
            async_strategy = "mcore"
        return original(async_strategy, module)

    return get_async_strategy


PATCH = Patch(
    id="without-resiliency-ext",
    symptom="AssertionError: Minimum required nvidia-resiliency-ext package version is 0.6.0.",
    when={"megatron-core": ">=0.17,<0.20"},
    actions=[
        wrap(f"{_STRATEGIES}.nvrx:has_nvrx_async_support", old_is_absent, needed=always),
        wrap(f"{_STRATEGIES}.torch:get_async_strategy", fall_back, needed=always),
    ],
)
