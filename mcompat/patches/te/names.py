"""The names under which releases keep TransformerEngine's layers and the FP8 helpers."""

from mcompat.engine import Patch, alias_module
from mcompat.patches._declare import backport, backported_module, on

_FP8 = "correct_amax_history_if_needed get_fp8_context"

PATCHES = [
    Patch(
        id="fp8-helpers",
        symptom="ModuleNotFoundError: No module named 'megatron.core.fp8_utils'",
        doc="""`fp8_utils` and `enums.Fp8Recipe` exist from 0.12. `get_fp8_context` gives the context that 0.11's
        own block uses. `correct_amax_history_if_needed` has nothing to do, and refuses FP8 parameters on
        TransformerEngine 1.x.""",
        when=on(">=0.11,<0.12"),
        actions=[
            backported_module("fp8_utils", {"te.fp8_utils": _FP8}),
            *backport("enums", "Fp8Recipe", "layers.enums"),
        ],
    ),
    Patch(
        id="custom-layers-module",
        symptom="ModuleNotFoundError: No module named 'megatron.core.transformer.custom_layers.transformer_engine'",
        doc="""0.17 removed this old name of `extensions.transformer_engine`. It is the same module again, and can go
        when mbridge imports the new name.""",
        when=on(">=0.17"),
        actions=[
            alias_module(
                "megatron.core.transformer.custom_layers.transformer_engine",
                "megatron.core.extensions.transformer_engine",
            )
        ],
    ),
]
