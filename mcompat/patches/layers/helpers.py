"""What frameworks' own layers import from later releases."""

from mcompat.engine import Patch, alias
from mcompat.patches._declare import backport, backported_module, on

_MLA = "transformer.multi_latent_attention"

PATCHES = [
    Patch(
        id="layer-helpers",
        symptom="ImportError: cannot import name 'deprecate_inference_params' from 'megatron.core.utils'",
        doc="""Frameworks' own layers import `deprecate_inference_params` and `WrappedTensor`, which exist from 0.12,
        and take other names from modules that hold them only from 0.12. They are added in full.""",
        when=on(">=0.11,<0.12"),
        actions=[
            *backport("utils", "deprecate_inference_params WrappedTensor", "layers.helpers"),
            *backport("transformer.attention", "deprecate_inference_params", "layers.helpers"),
            *backport("transformer.transformer_block", "deprecate_inference_params WrappedTensor", "layers.helpers"),
            *backport(_MLA, "deprecate_inference_params", "layers.helpers"),
            alias(
                f"megatron.core.{_MLA}:gather_from_sequence_parallel_region",
                "megatron.core.tensor_parallel.mappings:gather_from_sequence_parallel_region",
            ),
            alias(
                "megatron.core.transformer.transformer_block:get_transformer_layer_offset",
                "megatron.core.transformer.transformer_layer:get_transformer_layer_offset",
            ),
        ],
    ),
    Patch(
        id="layer-type",
        symptom="ImportError: cannot import name 'LayerType' from 'megatron.core.transformer.enums'",
        doc="`transformer.enums.LayerType` exists from 0.13. It is added.",
        when=on(">=0.11,<0.13"),
        actions=backport("transformer.enums", "LayerType", "layers.enums"),
    ),
    Patch(
        id="activations",
        symptom="ModuleNotFoundError: No module named 'megatron.core.activations'",
        doc="""`activations.squared_relu`, `quick_gelu` and `fast_gelu` exist from 0.14. They are added in full.""",
        when=on(">=0.11,<0.14"),
        actions=[backported_module("activations", {"layers.activations": "squared_relu quick_gelu fast_gelu"})],
    ),
    Patch(
        id="apply-module",
        symptom="ModuleNotFoundError: No module named 'megatron.core.typed_torch'",
        doc="`typed_torch.apply_module` exists from 0.16. It is added.",
        when=on(">=0.11,<0.16"),
        actions=[backported_module("typed_torch", {"layers.helpers": "apply_module"})],
    ),
]
