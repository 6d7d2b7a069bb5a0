"""Asking for TransformerEngine's layer spec with neither it nor the torch backend is an error that names both.

Megatron fails on an undefined name or, from 0.20, returns a spec of mock objects. It can go when Megatron checks.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Patch, has_parameter, package_absent, wrap
from mcompat.errors import UnsupportedError
from mcompat.patches._declare import on
from mcompat.patches.backend._targets import SPECS, is_served

_WITHOUT_TE = package_absent("transformer-engine")


def name_remedies(original: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_served():
            raise UnsupportedError(
                "TransformerEngine's layer spec was asked for, and TransformerEngine is not installed. Install it"
                " (pip install 'transformer-engine[pytorch]'), or set MCOMPAT_BACKEND=torch for the same layers in"
                " plain torch."
            )
        return original(*args, **kwargs)

    return function


def _guard(function: str, range_: str) -> Action:
    return wrap(
        f"{SPECS}:{function}", name_remedies, needed=_WITHOUT_TE, confirm=has_parameter("num_experts"), when=on(range_)
    )


PATCH = Patch(
    id="te-spec-needs-backend",
    symptom="NameError: name 'TESpecProvider' is not defined",
    when=on(">=0.11"),
    actions=[
        _guard("get_gpt_layer_with_transformer_engine_spec", "<0.17"),
        _guard("get_gpt_layer_with_transformer_engine_submodules", ">=0.17"),
    ],
)
