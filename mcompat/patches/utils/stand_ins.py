"""Frameworks import some classes at module level for features that only some releases have.

Each import succeeds, `isinstance` says False, and any use is refused with the releases that have the class:

| Class | Releases that have it |
|---|---|
| `MultimodalRotaryEmbedding`, `HybridDeviceOptimizer`, `modelopt.layers.Linear` | 0.12 on |
| `PipelineParallelLayerLayout`, `RouterGatingLinearFunction`, `TESpecProvider` | 0.13 on |
| `DynamicInferenceRequest` | 0.13 on |
| `TransformerModelChunkSchedulePlan`, `HyperCommGrid` | 0.14 on |
| The base class in `datasets.megatron_tokenizer` | up to 0.16 |

On 0.12 `MaxSequenceLengthOverflowError` can be named in an `except`, and nothing raises it.

It can go when frameworks import these only where they use them.
"""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, backported_module, names_in, on

_STAND_INS = "utils.stand_ins"
_IN_REAL_MODULES = [
    ("inference.inference_request", "DynamicInferenceRequest", "<0.13"),
    ("models.common.embeddings.rotary_pos_embedding", "MultimodalRotaryEmbedding", "<0.12"),
    ("transformer.moe.moe_utils", "RouterGatingLinearFunction", "<0.13"),
]
_IN_NEW_MODULES = [
    ("hyper_comm_grid", "HyperCommGrid", "<0.14"),
    ("extensions.transformer_engine_spec_provider", "TESpecProvider", "<0.13"),
    ("models.common.model_chunk_schedule_plan", "TransformerModelChunkSchedulePlan", "<0.14"),
    ("datasets.megatron_tokenizer", "MegatronLegacyTokenizer MegatronTokenizer", ">=0.17"),
]
_OVERFLOW = ("inference.contexts.dynamic_context", "MaxSequenceLengthOverflowError")
_LAYOUT = ("transformer.pipeline_parallel_layer_layout", "PipelineParallelLayerLayout")
_OFFLOADING = ("optimizer.cpu_offloading.hybrid_optimizer", "HybridDeviceOptimizer")
_MODELOPT = ("post_training.modelopt.layers", "Linear")

PATCH = Patch(
    id="feature-stand-ins",
    symptom="ModuleNotFoundError: No module named 'megatron.core.models.common.model_chunk_schedule_plan'",
    when=on(">=0.11"),
    actions=[
        *(action for module, name, range_ in _IN_REAL_MODULES for action in backport(module, name, _STAND_INS, range_)),
        *(backported_module(module, {_STAND_INS: names}, range_) for module, names, range_ in _IN_NEW_MODULES),
        *backport(*_OVERFLOW, _STAND_INS, ">=0.12,<0.13"),
        backported_module(_LAYOUT[0], {_STAND_INS: _LAYOUT[1], "layers.enums": "LayerType"}, "<0.13"),
        backported_module("optimizer.cpu_offloading", {}, "<0.12"),
        backported_module(_OFFLOADING[0], {_STAND_INS: _OFFLOADING[1]}, "<0.12", after="optimizer"),
        backported_module("post_training", {}, "<0.12"),
        backported_module("post_training.modelopt", {}, "<0.12", after="utils"),
        backported_module(_MODELOPT[0], {_STAND_INS: _MODELOPT[1]}, "<0.12", after="utils"),
    ],
    covers=names_in(*_OVERFLOW),
    refuses=[
        name
        for module, names, *_ in (*_IN_REAL_MODULES, *_IN_NEW_MODULES, _LAYOUT, _OFFLOADING, _MODELOPT)
        for name in names_in(module, names)
    ],
)
