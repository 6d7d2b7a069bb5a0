"""mbridge mishandles the multi-token prediction layers of MiMo and DeepSeek-V3.

MiMo's cannot be built, since the bridge gives Megatron a config in the place of a spec. Its projection takes the hidden
state first and the embedding second, Megatron's the other way round, so its halves are now swapped in both directions.
Both families fail on the name that newer cores give the inner layer, and DeepSeek-V3 on any depth but 61.

It can go when mbridge's wheel has these fixes.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, not_, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import MBRIDGE

_MIMO = "mbridge.models.mimo"
_DEEPSEEK = "mbridge.models.deepseek_v3:DeepseekV3Bridge"


def with_a_spec(original: Function) -> Function:
    def get_gpt_mtp_block_spec(config: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        from mbridge.core import llm_bridge

        if spec is config:
            spec = llm_bridge.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
        return original(config, spec, *args, **kwargs)

    return get_gpt_mtp_block_spec


def _swapped(name: str, weight: Any) -> Any:
    if not name.endswith("eh_proj.weight"):
        return weight
    corrected(PATCH.id, "MiMo's prediction layer would take the embedding for the hidden state")
    return weight.roll(weight.shape[1] // 2, dims=1)


def swap_in(original: Function) -> Function:
    def _weight_to_mcore_format(self: Any, name: str, weights: Any) -> Any:
        return _swapped(name, original(self, name, weights))

    return _weight_to_mcore_format


def swap_out(original: Function) -> Function:
    def _weight_to_hf_format(self: Any, name: str, weight: Any) -> Any:
        return original(self, name, _swapped(name, weight))

    return _weight_to_hf_format


def under_the_old_name(original: Function) -> Function:
    def _convert_mtp_param(self: Any, name: str) -> Any:
        return original(self, name.replace(".mtp_model_layer.", ".transformer_layer."))

    return _convert_mtp_param


def at_any_depth(original: Function) -> Function:
    def _convert_mtp_param(self: Any, name: str) -> Any:
        depth = self.config.num_layers
        with attribute(self.config, "num_layers", 61):
            return [theirs.replace(".layers.61.", f".layers.{depth}.") for theirs in original(self, name)]

    return _convert_mtp_param


_LACKS_SWAP = not_(mentions("eh_proj.weight"))

PATCH = Patch(
    id="mbridge-prediction-layers",
    symptom="AssertionError: mtp not found",
    when=MBRIDGE,
    kind="correction",
    actions=[
        wrap(f"{_MIMO}:get_gpt_mtp_block_spec", with_a_spec, confirm=has_parameter("spec")),
        wrap(f"{_MIMO}:MimoBridge._weight_to_mcore_format", swap_in, needed=_LACKS_SWAP),
        wrap(f"{_MIMO}:MimoBridge._weight_to_hf_format", swap_out, needed=_LACKS_SWAP),
        wrap(f"{_MIMO}:MimoBridge._convert_mtp_param", under_the_old_name, confirm=mentions("transformer_layer")),
        wrap(f"{_DEEPSEEK}._convert_mtp_param", under_the_old_name, confirm=mentions("mtp_num_layers")),
        wrap(f"{_DEEPSEEK}._convert_mtp_param", at_any_depth, confirm=mentions("mtp_num_layers")),
    ],
)
