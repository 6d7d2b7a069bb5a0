"""0.17 to 0.19 cannot save asynchronously without nvidia-resiliency-ext, nor from 0.17.1 be imported beside an old one.

One older than 0.6 now counts as absent, as it does from 0.20. Without a usable one, an asynchronous save warns and
uses Megatron's own writer, which writes the same files and which these releases use for every synchronous save.
"""

from __future__ import annotations

import warnings
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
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
        from megatron.core.dist_checkpointing.strategies.torch import HAVE_NVRX

        if async_strategy == "nvrx" and not HAVE_NVRX:
            if module is None:  # otherwise 0.17.0 asks for a reader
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
        wrap(
            f"{_STRATEGIES}.nvrx:has_nvrx_async_support",
            old_is_absent,
            confirm=mentions("is_nvrx_min_version"),
            when={"megatron-core": ">=0.17.1"},
        ),
        wrap(f"{_STRATEGIES}.torch:get_async_strategy", fall_back, confirm=mentions("_import_mcore_async")),
    ],
)
