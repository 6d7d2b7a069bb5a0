"""Before 0.6, megatron-bridge's Gemma 3 lets an image's tokens see only the earlier ones, and gives wrong logits.

The model makes the right mask on its first stage, and its causal layers ignore it. A batch with images now gets that
mask on every stage. Images in a packed batch or under context parallelism are refused. A batch of text keeps its
results. On 0.3 the sequence is also divided for sequence parallelism before it is for context parallelism, which mixes
up the tokens; the order is now the other.

It can go when 0.6 is the oldest release.
"""

from __future__ import annotations

import sys
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument
from mcompat.patches.bridges._scattering import scatter_embeddings
from mcompat.patches.bridges._targets import MODELS, megatron_bridge

_ID = "megatron-bridge-gemma3-images"
_MODULE = f"{MODELS}.gemma_vl.modeling_gemma3_vl"


def mask_only_images(original: Function) -> Function:
    def _compute_attention_mask(self: Any, input_ids: Any) -> Any:
        has_images = input_ids is not None and bool((input_ids == self.config.image_token_id).any())
        if not has_images:
            return original(self, input_ids) if self.config.is_vision_language else None
        with attribute(self, "pre_process", True):
            return original(self, input_ids)

    return _compute_attention_mask


def read_the_mask(original: Function) -> Function:
    masks = Argument(original, "attention_mask")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.transformer.enums import AttnMaskType

        from mcompat.weights import reject_mismatches

        # Only the model with a vision tower makes its own mask.
        if (mask := masks.get((self, *args), kwargs)) is None or not hasattr(self.config, "vision_config"):
            return original(self, *args, **kwargs)
        if self.config.is_vision_language and not (~mask).triu(1).any():
            return original(self, *args, **kwargs)
        if kwargs.get("packed_seq_params") is not None or self.config.context_parallel_size > 1:
            why = "an image's tokens cannot all see each other in a packed batch or under context parallelism"
            reject_mismatches({"mm_tokens_per_image": why})
            return original(self, *args, **kwargs)
        corrected(_ID, "an image's tokens would see only the earlier ones")
        core = self.core_attention
        attend = core.forward
        if window := core.config.window_size:
            mask = mask | mask.new_ones(mask.shape[-2:]).tril(-window[0] - 1)

        def attend_as_masked(query: Any, key: Any, value: Any, _: Any, **kwargs: Any) -> Any:
            with attribute(core, "window_size", (-1, -1)):
                return attend(query, key, value, mask, **{**kwargs, "attn_mask_type": AttnMaskType.arbitrary})

        # A recomputation of the core alone would run later, and without the mask.
        with attribute(core, "forward", attend_as_masked), attribute(self, "checkpoint_core_attention", False):
            return original(self, *args, **kwargs)

    return forward


def scatter_last(original: Function) -> Function:
    scattering = scatter_embeddings(_ID)(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.context_parallel_size == 1:
            return original(self, *args, **kwargs)
        with attribute(sys.modules[_MODULE], "scatter_to_sequence_parallel_region", lambda whole: whole):
            return scattering(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id=_ID,
    symptom="Gemma 3's logits for an image differ from transformers'",
    when=megatron_bridge(">=0.3,<0.6"),
    kind="correction",
    actions=[
        wrap(
            f"{_MODULE}:Gemma3VLModel._compute_attention_mask",
            mask_only_images,
            confirm=mentions("pre_process"),
        ),
        wrap(
            f"{MODELS}.gemma.gemma3_provider:Gemma3SelfAttention.forward",
            read_the_mask,
            confirm=mentions("_is_local_attn_layer"),
        ),
        wrap(
            f"{_MODULE}:Gemma3VLModel.forward",
            scatter_last,
            confirm=mentions("slice_batch_for_context_parallel"),
            when=megatron_bridge("<0.4"),
        ),
    ],
)
