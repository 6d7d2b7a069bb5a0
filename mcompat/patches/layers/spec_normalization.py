"""The local layer spec and the decoder block spec take `normalization` from 0.12.

With "RMSNorm" they choose torch's norm over apex's, which has no RMSNorm; the kind of norm itself always comes from
the config. The patch does the same on 0.11.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, wrap

SPECS = "megatron.core.models.gpt.gpt_layer_specs"
TARGETS = (f"{SPECS}:get_gpt_layer_local_spec", f"{SPECS}:get_gpt_decoder_block_spec")


def accept_normalization(original: Function) -> Function:
    def get_spec(*args: Any, normalization: str | None = None, **kwargs: Any) -> Any:
        if normalization != "RMSNorm":
            return original(*args, **kwargs)
        from megatron.core.models.gpt import gpt_layer_specs
        from megatron.core.transformer.torch_norm import WrappedTorchNorm

        default, gpt_layer_specs.LNImpl = gpt_layer_specs.LNImpl, WrappedTorchNorm
        try:
            return original(*args, **kwargs)
        finally:
            gpt_layer_specs.LNImpl = default

    return get_spec


PATCH = Patch(
    id="spec-normalization",
    symptom="TypeError: get_gpt_layer_local_spec() got an unexpected keyword argument 'normalization'",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[wrap(target, accept_normalization, needed=lacks_parameter("normalization")) for target in TARGETS],
    covers=[f"{target}(normalization)" for target in TARGETS],
)
