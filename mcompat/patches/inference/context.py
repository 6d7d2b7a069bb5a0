"""From 0.12 the KV cache is an `inference_context`; 0.11 calls it `inference_params` and has no `inference.contexts`.

The patch supplies `StaticInferenceContext` and `BaseInferenceContext`, and passes `inference_context=` on under the
old name in the model, the block, the layer and the attention. `materialize_only_last_token_logits` is honoured, and
is off by default as in 0.12. There is no dynamic batching.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, provide_module, signature_of, wrap
from mcompat.errors import UsageError

CONTEXTS = "megatron.core.inference.contexts"
BASE = {"BaseInferenceContext": "mcompat.patches.inference.impl.contexts:BaseInferenceContext"}
STATIC = {"StaticInferenceContext": "mcompat.patches.inference.impl.contexts:StaticInferenceContext"}

MODEL = "megatron.core.models.gpt.gpt_model:GPTModel.forward"
LAYERS = (
    "megatron.core.transformer.transformer_block:TransformerBlock.forward",
    "megatron.core.transformer.transformer_layer:TransformerLayer.forward",
    "megatron.core.transformer.attention:Attention.forward",
    "megatron.core.transformer.multi_latent_attention:MultiLatentAttention.forward",
)


def accept_context(original: Function) -> Function:
    def forward(self: Any, *args: Any, inference_context: Any = None, **kwargs: Any) -> Any:
        if inference_context is not None:
            if kwargs.get("inference_params") not in (None, inference_context):
                raise UsageError("inference_context and inference_params are two names for one argument; pass one")
            kwargs["inference_params"] = inference_context
        return original(self, *args, **kwargs)

    return forward


def keep_last_token(original: Function) -> Function:
    signature = signature_of(original)
    position = list(signature.parameters).index("inference_params") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        context = args[position] if len(args) > position else kwargs.get("inference_params")
        if not getattr(context, "materialize_only_last_token_logits", False) or self.training or not self.post_process:
            return output
        return output[:, -1:]

    return forward


PATCH = Patch(
    id="inference-context",
    symptom="ModuleNotFoundError: No module named 'megatron.core.inference.contexts'",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[
        provide_module(CONTEXTS, {**BASE, **STATIC}),
        provide_module(f"{CONTEXTS}.base_context", BASE, after="megatron.core.inference"),
        provide_module(f"{CONTEXTS}.static_context", STATIC, after="megatron.core.inference"),
        wrap(MODEL, keep_last_token, needed=lacks_parameter("inference_context")),
        *(wrap(target, accept_context, needed=lacks_parameter("inference_context")) for target in (MODEL, *LAYERS)),
    ],
    covers=[
        *(f"{CONTEXTS}:{name}" for name in (*BASE, *STATIC)),
        f"{CONTEXTS}.base_context:BaseInferenceContext",
        f"{CONTEXTS}.static_context:StaticInferenceContext",
        *(f"{target}(inference_context)" for target in (MODEL, *LAYERS)),
    ],
)
