"""The functions that place layers on pipeline stages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

STATE = "megatron.core.parallel_state"
SPECS = "megatron.core.models.gpt.gpt_layer_specs"
MTP = "megatron.core.transformer.multi_token_prediction"

PREDICATES = [
    f"{STATE}:is_pipeline_first_stage",
    f"{STATE}:is_pipeline_last_stage",
    f"{STATE}:is_rank_in_embedding_group",
]
SET_RANK = f"{STATE}:set_virtual_pipeline_model_parallel_rank"
OFFSET = "megatron.core.transformer.transformer_layer:get_transformer_layer_offset"
COUNT = "megatron.core.transformer.transformer_block:get_num_layers_to_build"
DECODER_SPEC = f"{SPECS}:get_gpt_decoder_block_spec"
MTP_SPEC = f"{SPECS}:get_gpt_mtp_block_spec"
MTP_BACKEND_SPEC = f"{MTP_SPEC}_for_backend"
MTP_COUNT = f"{MTP}:get_mtp_num_layers_to_build"
MTP_OFFSET = f"{MTP}:get_mtp_layer_offset"
HETEROGENEOUS_SPEC = "megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs:get_gpt_heterogeneous_layer_spec"
FORWARD_STEP = "megatron.core.pipeline_parallel.schedules:forward_step"
INTERLEAVED = "megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_with_interleaving"

GPT = "megatron.core.models.gpt.gpt_model:GPTModel"
BERT = "megatron.core.models.bert.bert_model:BertModel"
BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock"
LAYER = "megatron.core.transformer.transformer_layer:TransformerLayer"

# Where `vp_stage` stands among the positional arguments on the newest release. `pp_rank` follows it.
POSITION = {
    OFFSET: 1,
    COUNT: 1,
    DECODER_SPEC: 4,
    MTP_SPEC: 3,
    MTP_BACKEND_SPEC: 3,
    MTP_COUNT: 1,
    MTP_OFFSET: 1,
    HETEROGENEOUS_SPEC: 2,
}


def config_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("config")


def take(args: tuple[Any, ...], position: int, keyword_value: Any) -> tuple[tuple[Any, ...], Any]:
    """The other positional arguments, and the last one if it stands at `position`, else the keyword's value."""
    return (args[:-1], args[-1]) if len(args) == position + 1 and keyword_value is None else (args, keyword_value)
