"""Under sequence parallelism, megatron-bridge's Qwen2-Audio gives every rank the whole sequence.

The layers take it for a part, so the logits are wrong and there is no error. The sequence is now divided after the
audio has been put in.

It can go when the model scatters its embeddings.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import MODELS, megatron_bridge


def scatter_embeddings(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region

        if not (self.config.sequence_parallel and self.pre_process):
            return original(self, *args, **kwargs)
        corrected(PATCH.id, "each tensor-parallel rank would take the whole sequence for its part")
        inner = self.language_model.forward

        def on_own_part(*args: Any, decoder_input: Any, **kwargs: Any) -> Any:
            return inner(*args, decoder_input=scatter_to_sequence_parallel_region(decoder_input), **kwargs)

        with attribute(self.language_model, "forward", on_own_part):
            return original(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id="megatron-bridge-audio-sequence-parallel",
    symptom="Wrong logits for Qwen2-Audio with sequence_parallel=True",
    when=megatron_bridge(">=0.4"),
    kind="correction",
    actions=[
        wrap(
            f"{MODELS}.qwen_audio.modeling_qwen2_audio:Qwen2AudioModel.forward",
            scatter_embeddings,
            needed=not_(mentions("scatter_to_sequence_parallel_region")),
        )
    ],
)
