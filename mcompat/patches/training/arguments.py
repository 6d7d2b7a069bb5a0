"""`megatron.training`'s parsed arguments lost `moe_use_legacy_grouped_gemm` in 0.17.

Model providers written for earlier releases read it for every dense model, to pass it on to the layer spec. The parser
gets its old default, False, which is all that these releases implement. The command-line flag stays unknown. Saved
arguments gain this one entry.

It can go when frameworks stop reading the argument.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

NAME = "moe_use_legacy_grouped_gemm"


def keep_default(original: Function) -> Function:
    def add_megatron_arguments(*args: Any, **kwargs: Any) -> Any:
        parser = original(*args, **kwargs)
        if parser.get_default(NAME) is None:
            parser.set_defaults(**{NAME: False})
        return parser

    return add_megatron_arguments


PATCH = Patch(
    id="training-args-legacy-grouped-gemm",
    symptom=f"AttributeError: 'Namespace' object has no attribute '{NAME}'",
    when={"megatron-core": ">=0.17"},
    actions=[
        wrap("megatron.training.arguments:add_megatron_arguments", keep_default, confirm=mentions("_add_moe_args"))
    ],
)
