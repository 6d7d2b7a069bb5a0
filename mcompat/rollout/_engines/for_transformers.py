"""A transformers model, whose tensors are written in place."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import UnsupportedError, UsageError
from mcompat.rollout import _layout
from mcompat.rollout._engines.base import Engine, Scored
from mcompat.rollout._scoring import evaluating, log_probs_of


class Adapter(Engine):
    package = "transformers"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        if not engine.can_generate():
            raise UsageError(f"{type(engine).__name__} cannot generate; load the engine with AutoModelForCausalLM")
        self.config, self.dtype = engine.config, engine.dtype

    def layout(self) -> _layout.Layout:
        model = self.engine
        own = list(model.state_dict().values())
        if getattr(model, "is_quantized", False) or any(type(t) is not torch.Tensor or t.is_meta for t in own):
            raise UnsupportedError("a transformers model that is quantized, sharded or offloaded cannot be synced")
        layout = _layout.of_model(model)
        storages = {tensor.untyped_storage().data_ptr() for tensor in own}
        for name, weight in layout.weights.items():
            if weight.untyped_storage().data_ptr() not in storages:
                raise UnsupportedError(f"transformers rearranges {name} as it loads it, so it cannot be synced")
        self._weights = layout.weights
        return layout

    def begin(self, bucket_bytes: int) -> None:
        pass

    def add(self, name: str, weight: Any) -> None:
        if (target := self._weights.get(name)) is not None:
            target.copy_(weight if weight.shape == target.shape else weight.mT)

    def send(self) -> None:
        pass

    def end(self) -> set[str]:
        return set()  # its cache lasts for one call

    def score(self, sequences: list[list[int]]) -> list[Scored]:
        for module in self.engine.modules():
            if hasattr(module, "rope_deltas"):  # Qwen-VL would add those of the last generation to the positions
                module.rope_deltas = None
        results = []
        with evaluating([self.engine]):
            for sequence in sequences:
                logits = self.engine(torch.tensor([sequence], device=self.engine.device), use_cache=False).logits[0]
                tokens = [*sequence, int(logits[-1].argmax())]
                results.append(Scored(tokens, log_probs_of(tokens[1:], logits).tolist()))
        return results
