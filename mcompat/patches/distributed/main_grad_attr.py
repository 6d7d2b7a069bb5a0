"""The function that names the attribute in which a gradient is kept."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, signature_of, wrap
from mcompat.patches._declare import on

_MAIN_GRAD = "megatron.core.distributed.finalize_model_grads:_get_main_grad_attr"


def drop_fsdp_flag(original: Function) -> Function:
    # Not in the signature: slime counts the parameters.
    def _get_main_grad_attr(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("use_custom_fsdp", None)
        kwargs.pop("use_megatron_fsdp", None)
        return original(*args[:1], **kwargs)

    return _get_main_grad_attr


def _takes_one_argument(function: Function) -> bool:
    return len(signature_of(function).parameters) == 1


PATCHES = [
    Patch(
        id="main-grad-attr-flag",
        symptom="TypeError: _get_main_grad_attr() takes 1 positional argument but 2 were given",
        doc="""0.15 removed the FSDP flag of `_get_main_grad_attr`. It is dropped: since 0.14, FSDP keeps gradients
        under the same attribute as DDP. It can go when no supported framework passes the flag.""",
        when=on(">=0.15"),
        actions=[wrap(_MAIN_GRAD, drop_fsdp_flag, needed=_takes_one_argument)],
        covers=[f"{_MAIN_GRAD}(use_custom_fsdp)", f"{_MAIN_GRAD}(use_megatron_fsdp)"],
    ),
]
