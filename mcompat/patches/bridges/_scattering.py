"""Divide the sequence for a model that hands its language model the whole of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, corrected
from mcompat.patches._shadow import attribute


def scatter_embeddings(patch_id: str) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region

            if not (self.config.sequence_parallel and self.pre_process):
                return original(self, *args, **kwargs)
            corrected(patch_id, "the tensor-parallel ranks would not get their own parts of the sequence")
            inner = self.language_model.forward

            def on_own_part(*args: Any, decoder_input: Any, **kwargs: Any) -> Any:
                return inner(*args, decoder_input=scatter_to_sequence_parallel_region(decoder_input), **kwargs)

            with attribute(self.language_model, "forward", on_own_part):
                return original(self, *args, **kwargs)

        return forward

    return make
