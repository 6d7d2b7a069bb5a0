"""mbridge always asks for TransformerEngine's layers, and knows parameters only by the names that those give them.

Where TransformerEngine is absent it builds Megatron's own layers, with the fused kernels that are not installed turned
off. Norms and experts are shown to the bridge under the names that its tables use. Attention stays causal when it is
given a padding mask, as TransformerEngine's does. FP8 and other features that need TransformerEngine are refused.
With `MCOMPAT_BACKEND=torch` it builds that spec on the [torch backend](backend.md) instead.

It can go when mbridge has a local layer spec.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, wrap
from mcompat.patches.bridges._targets import BRIDGE, LLM_BRIDGE, MBRIDGE, without_te


def build_local(original: Function) -> Function:
    def get_gpt_decoder_block_spec(config: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.local_layers import block_spec

        return block_spec(config, **kwargs)

    return get_gpt_decoder_block_spec


def turn_off_fusions(original: Function) -> Function:
    def _build_base_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches._shadow import attribute
        from mcompat.patches.bridges.impl.local_layers import unfused

        # The first two are the method's own defaults, and `extra_args` wins over everything.
        changes = unfused({"masked_softmax_fusion": True, "normalization": "RMSNorm", **kwargs, **self.extra_args})
        with attribute(self, "extra_args", {**self.extra_args, **changes}):
            return original(self, *args, **kwargs)

    return _build_base_config


def rename(original: Function) -> Function:
    def convert(self: Any, models: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.mbridge_weights import with_te_names

        return original(self, [with_te_names(self, model) for model in models], *args, **kwargs)

    return convert


PATCH = Patch(
    id="mbridge-local-layers",
    symptom="NotImplementedError: Unsupported parameter name: decoder.layers.0.input_layernorm.weight",
    when=MBRIDGE,
    actions=[
        wrap(
            "mbridge.core.llm_bridge:get_gpt_decoder_block_spec",
            build_local,
            needed=without_te,
            confirm=has_parameter("use_transformer_engine"),
        ),
        wrap(
            f"{LLM_BRIDGE}._build_base_config",
            turn_off_fusions,
            needed=without_te,
            confirm=mentions("masked_softmax_fusion"),
        ),
        wrap(
            f"{BRIDGE}.load_weights",
            rename,
            needed=without_te,
            confirm=mentions("_weight_name_mapping_mcore_to_hf"),
        ),
        wrap(f"{BRIDGE}.export_weights", rename, needed=without_te, confirm=mentions("_weight_to_hf_format")),
    ],
)
