"""Under sequence parallelism, megatron-bridge's Qwen2-Audio gives every rank the whole sequence.

The layers take it for a part, so the logits are wrong and there is no error. The sequence is now divided after the
audio has been put in.

It can go when the model scatters its embeddings.
"""

from __future__ import annotations

from mcompat.engine import Patch, mentions, not_, wrap
from mcompat.patches.bridges._scattering import scatter_embeddings
from mcompat.patches.bridges._targets import MODELS, megatron_bridge

_ID = "megatron-bridge-audio-sequence-parallel"

PATCH = Patch(
    id=_ID,
    symptom="Wrong logits for Qwen2-Audio with sequence_parallel=True",
    when=megatron_bridge(">=0.4"),
    kind="correction",
    actions=[
        wrap(
            f"{MODELS}.qwen_audio.modeling_qwen2_audio:Qwen2AudioModel.forward",
            scatter_embeddings(_ID),
            needed=not_(mentions("scatter_to_sequence_parallel_region")),
        )
    ],
)
