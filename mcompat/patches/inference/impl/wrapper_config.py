"""The `InferenceWrapperConfig` of releases up to 0.16, and its translation to and from an inference context."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mcompat.engine import refuse
from mcompat.errors import UsageError

_NEVER_SPLIT = 2**62  # 0.11 and 0.12 do not know -1
_SWITCHES = ("nccl_all_reduce_for_prefill", "fp8", "moe_pad_experts_for_cuda_graph_inference")
_FOR_PIPELINES = ("hidden_size", "params_dtype", "fp32_residual_connection")


@dataclass
class InferenceWrapperConfig:
    hidden_size: int
    params_dtype: Any
    inference_batch_times_seqlen_threshold: int
    padded_vocab_size: int
    inference_max_requests: int = 8
    inference_max_seq_length: int = 2560
    fp32_residual_connection: bool = False
    nccl_all_reduce_for_prefill: bool = False
    fp8: str | None = None
    moe_pad_experts_for_cuda_graph_inference: bool = False

    def add_attributes(self, attribute_value_pair: dict[str, Any]) -> None:
        vars(self).update(attribute_value_pair)


def _config_and_vocabulary(model: Any) -> tuple[Any, int]:
    from megatron.core.utils import get_model_config, unwrap_model

    language_model = unwrap_model(model)
    return get_model_config(model), getattr(language_model, "language_model", language_model).vocab_size


def _check_against(model: Any, config: Any) -> None:
    model_config, vocabulary = _config_and_vocabulary(model)
    names = [name for name in _SWITCHES if getattr(config, name)]
    if model_config.pipeline_model_parallel_size > 1:
        names += _FOR_PIPELINES
    conflicts = {name: own for name in names if (own := getattr(model_config, name)) != getattr(config, name)}
    if config.padded_vocab_size < vocabulary:  # it is the limit of the tokens that are sampled
        conflicts["padded_vocab_size"] = vocabulary
    for name, own in conflicts.items():
        refuse(
            f"InferenceWrapperConfig({name}={getattr(config, name)!r})",
            until="0.16",
            why=f"this release takes the value from the model, where it is {own!r}",
        )


def to_context(
    model: Any, inference_wrapper_config: Any, inference_context: Any = None, pg_collection: Any = None
) -> tuple[Any, Any]:
    """Takes a wrapper's arguments as of 0.16, and returns its config and its context."""
    from megatron.core.inference.contexts import StaticInferenceContext

    _check_against(model, inference_wrapper_config)
    if inference_context is None:
        inference_context = StaticInferenceContext.from_config(inference_wrapper_config)
    if pg_collection is not None:
        inference_context.config.pg_collection = pg_collection
    return inference_wrapper_config, inference_context


def to_config(model: Any, context: Any) -> Any:
    """The installed release's own config, with what later releases read from the model and the context."""
    from megatron.core.inference.model_inference_wrappers import inference_wrapper_config as module

    if context is None:
        raise UsageError("an inference wrapper needs an inference context or an InferenceWrapperConfig")
    model_config, vocabulary = _config_and_vocabulary(model)
    own = module.InferenceWrapperConfig.__dataclass_fields__
    shared = [name for name in (*_FOR_PIPELINES, *_SWITCHES) if name in own and hasattr(model_config, name)]
    return module.InferenceWrapperConfig(
        **{name: getattr(model_config, name) for name in shared},
        inference_batch_times_seqlen_threshold=_NEVER_SPLIT,
        padded_vocab_size=vocabulary,
        inference_max_requests=getattr(context, "max_batch_size", None) or context.max_requests,
        inference_max_seq_length=context.max_sequence_length,
    )
