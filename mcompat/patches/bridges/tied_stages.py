"""megatron-bridge fails on an embedding that two pipeline stages hold.

- Before 0.6 a tied model with virtual stages cannot be loaded: the output layer is looked for in the first chunk.
- On 0.2 a tied model cannot be loaded on more than two stages.
- Before 0.5 a model whose multi-token prediction has a copy of the embedding on the last stage cannot be exported.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import MODEL_BRIDGE, MODELS, megatron_bridge


def from_the_end_chunks(original: Function) -> Function:
    def _broadcast_shared_embeddings(self: Any, megatron_model: Any) -> Any:
        from megatron.core import parallel_state

        stage = parallel_state.get_pipeline_model_parallel_rank()
        if stage == 0:
            return original(self, megatron_model)
        is_last = stage == parallel_state.get_pipeline_model_parallel_world_size() - 1
        return original(self, megatron_model[-1:]) if is_last else None

    return _broadcast_shared_embeddings


def from_the_first_stage(original: Function) -> Function:
    def megatron_to_hf(self: Any, megatron_weights: Any, megatron_module: Any) -> Any:
        if self.megatron_param.endswith("embedding.word_embeddings.weight") and self.pp_rank != 0:
            megatron_weights = megatron_module = None
        return original(self, megatron_weights, megatron_module)

    return megatron_to_hf


PATCH = Patch(
    id="megatron-bridge-tied-stages",
    symptom="AssertionError: Output layer not found",
    when=megatron_bridge("<0.6"),
    actions=[
        wrap(f"{MODEL_BRIDGE}._broadcast_shared_embeddings", from_the_end_chunks, confirm=mentions("output_layer")),
        wrap(
            f"{MODELS}.conversion.param_mapping:AutoMapping.megatron_to_hf",
            from_the_first_stage,
            confirm=mentions("broadcast_obj_from_pp_rank"),
            when=megatron_bridge("<0.5"),
        ),
    ],
)
