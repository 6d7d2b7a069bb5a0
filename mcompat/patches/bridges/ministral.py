"""megatron-bridge's Ministral 3 computes something else than transformers', without an error.

- Its queries are scaled by their place in the rank's tensor and not in their sequence. That is wrong after a cache, and
  before 0.8 in a packed batch and under context parallelism, once there are more tokens than the unscaled length.
- On 0.3, under sequence parallelism, every rank gets the whole sequence.
- The head is tied by the language model's flag, while transformers reads the whole model's. Where the two differ, the
  checkpoint now decides: it is tied if that has no head.

`megatron-bridge-ignored-config` carries over its YaRN, which before 0.8 is not rounded as transformers' is.

It can go when 0.8 is the oldest release and reads both flags.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._scattering import scatter_embeddings
from mcompat.patches.bridges._targets import MODELS, megatron_bridge

_ID = "megatron-bridge-ministral"
_HOME = f"{MODELS}.ministral3"


def tie_as_stored(original: Function) -> Function:
    def provider_bridge(self: Any, hf_pretrained: Any, *args: Any, **kwargs: Any) -> Any:
        whole, text = hf_pretrained.config, hf_pretrained.config.text_config
        source = getattr(getattr(hf_pretrained, "state", None), "source", None)
        if source is not None and whole.tie_word_embeddings != text.tie_word_embeddings:
            is_tied = not any(name.endswith("lm_head.weight") for name in source.get_all_keys())
            if text.tie_word_embeddings and not is_tied:
                corrected(_ID, "the checkpoint's own lm_head.weight would be replaced with its embedding")
            text.tie_word_embeddings = is_tied
        provider = original(self, hf_pretrained, *args, **kwargs)
        provider.image_token_id = whole.image_token_index  # always 10 before 0.6
        return provider

    return provider_bridge


def _places_of(tokens: Any, packing: Any, cp_group: Any) -> Any:
    import torch

    from mcompat.patches.rotary.impl.packed_rows import starts_and_positions

    rank, ranks = (0, 1) if cp_group is None else (cp_group.rank(), cp_group.size())
    if packing is None:
        bounds = torch.tensor([0, len(tokens) * ranks])
    else:
        bounds = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
    return starts_and_positions(bounds.to(tokens.device), len(tokens), rank, ranks)[1]


def scale_by_position(original: Function) -> Function:
    knows_parts = mentions("get_llama_4_scaling_positions")(original)

    def forward(self: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        packing, ranks = kwargs.get("packed_seq_params"), self.config.context_parallel_size
        is_misplaced = len(query) < len(key) or (not knows_parts and (packing is not None or ranks > 1))
        if not is_misplaced or not self.beta or len(key) * ranks <= self.max_position_embeddings:
            return original(self, query, key, *args, **kwargs)
        corrected(_ID, "queries would be scaled by their place in the batch, and not in their sequence")
        places = _places_of(query, packing, self.cp_group if ranks > 1 else None) + len(key) - len(query)
        scale = self._get_llama_4_attn_scale(places, self.beta, self.max_position_embeddings, query.shape)
        scaled = query * scale.to(query.dtype)
        with attribute(self, "beta", 0):
            return original(self, scaled, key, *args, **kwargs)

    return forward


PATCH = Patch(
    id=_ID,
    symptom="Wrong logits for Ministral 3 in a long packed batch, or with sequence_parallel=True",
    when={**megatron_bridge(">=0.3"), "transformers": ">=5"},
    kind="correction",
    actions=[
        wrap(
            f"{_HOME}.ministral3_bridge:Ministral3Bridge.provider_bridge",
            tie_as_stored,
            confirm=mentions("tie_word_embeddings"),
        ),
        wrap(
            f"{_HOME}.ministral3_provider:MinistralTEDotProductAttention.forward",
            scale_by_position,
            confirm=mentions("_get_llama_4_attn_scale"),
        ),
        wrap(
            f"{_HOME}.modeling_ministral3:Ministral3Model.forward",
            scatter_embeddings(_ID),
            needed=not_(mentions("scatter_to_sequence_parallel_region")),
            when=megatron_bridge("<0.4"),
        ),
    ],
)
