"""Frameworks import some classes at module level for features that only some releases have.

Each import succeeds, `isinstance` says False, and making an instance is refused with the releases that have the class:

| Class | Releases that have it |
|---|---|
| `MultimodalRotaryEmbedding` | 0.12 on |
| `PipelineParallelLayerLayout` | 0.13 on |
| `TransformerModelChunkSchedulePlan` | 0.14 on |
| `InferenceWrapperConfig` | up to 0.16 |

It can go when frameworks import these only where they use them.
"""

from mcompat.engine import Patch
from mcompat.patches.moved._declare import backport, backported_module, names_in, on

_LAYOUT = "transformer.pipeline_parallel_layer_layout"
_PLAN = "models.common.model_chunk_schedule_plan"
_WRAPPER_CONFIG = "inference.model_inference_wrappers.inference_wrapper_config"

PATCH = Patch(
    id="feature-stand-ins",
    symptom="ModuleNotFoundError: No module named 'megatron.core.models.common.model_chunk_schedule_plan'",
    when=on(">=0.11"),
    actions=[
        *backport("models.common.embeddings.rotary_pos_embedding", "MultimodalRotaryEmbedding", "stand_ins", "<0.12"),
        backported_module(_LAYOUT, "<0.13", stand_ins="PipelineParallelLayerLayout", enums="LayerType"),
        backported_module(_PLAN, "<0.14", stand_ins="TransformerModelChunkSchedulePlan"),
        backported_module(_WRAPPER_CONFIG, ">=0.17", stand_ins="InferenceWrapperConfig"),
    ],
    covers=[
        *names_in(_LAYOUT, "PipelineParallelLayerLayout LayerType"),
        *names_in(_PLAN, "TransformerModelChunkSchedulePlan"),
        *names_in(_WRAPPER_CONFIG, "InferenceWrapperConfig"),
    ],
)
