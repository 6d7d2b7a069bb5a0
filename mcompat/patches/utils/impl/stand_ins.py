"""Stand-ins for features that a release lacks. They let an unguarded import succeed, and refuse any use."""

from __future__ import annotations

from typing import Any, NoReturn

from mcompat.engine import refuse
from mcompat.versions.table import CORE, MEGATRON_BRIDGE


def _class(name: str, *methods: str, since: str | None = None, until: str | None = None, package: str = CORE) -> type:
    """A class with no instances, so `isinstance` rightly says False. `methods` are those called on the class."""

    def refuse_use(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(name, since=since, until=until, package=package)

    members = dict.fromkeys(("__new__", *methods), staticmethod(refuse_use))
    return type(name.rpartition(".")[2], (), {**members, "__module__": __name__})


FullyShardedDataParallel = _class("FullyShardedDataParallel", since="0.12")
MultiTokenPredictionBlock = _class("MultiTokenPredictionBlock", since="0.12")
MultiTokenPredictionLayer = _class("MultiTokenPredictionLayer", since="0.12")
MTPLossAutoScaler = _class("MTPLossAutoScaler", "apply", "set_loss_scale", since="0.12")
MultimodalRotaryEmbedding = _class("MultimodalRotaryEmbedding", since="0.12")
PipelineParallelLayerLayout = _class("PipelineParallelLayerLayout", "from_str", "parse_str_to_list", since="0.13")
TransformerModelChunkSchedulePlan = _class("TransformerModelChunkSchedulePlan", "run", since="0.14")
MegatronLegacyTokenizer = _class("MegatronLegacyTokenizer", until="0.16")
MegatronTokenizer = MegatronLegacyTokenizer
HybridDeviceOptimizer = _class("HybridDeviceOptimizer", since="0.12")
Linear = _class("post_training.modelopt.layers.Linear", since="0.12")
RouterGatingLinearFunction = _class("RouterGatingLinearFunction", "apply", since="0.13")
HyperCommGrid = _class("HyperCommGrid", since="0.14")
get_megatron_muon_optimizer = _class("get_megatron_muon_optimizer", since="0.16")
set_model_to_sequence_parallel = _class("set_model_to_sequence_parallel", since="0.13")
get_overlap_moe_expert_parallel_comm_order = _class(
    "get_overlap_moe_expert_parallel_comm_order", since="0.16", until="0.20"
)
DynamicInferenceRequest = _class("DynamicInferenceRequest", since="0.13")
MaxSequenceLengthOverflowError = type("MaxSequenceLengthOverflowError", (Exception,), {})  # nothing raises it
TESpecProvider = _class("TESpecProvider", since="0.13")
VLMLoRA = _class("VLMLoRA", since="0.3", package=MEGATRON_BRIDGE)
load_peft_adapter_checkpoint = _class("load_peft_adapter_checkpoint", since="0.5", package=MEGATRON_BRIDGE)
get_async_strategy = _class("get_async_strategy", since="0.17", until="0.19")
