"""Stream a bridge's export into an engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mcompat.errors import RolloutError, UsageError
from mcompat.rollout import _engines
from mcompat.rollout._engines.base import Engine
from mcompat.rollout._together import Together
from mcompat.value_head.head import chunks_of
from mcompat.weights import listed, matches_any

_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight")


def _vocabulary(bridge: Any) -> int:
    source = bridge.hf_pretrained if hasattr(bridge, "hf_pretrained") else bridge.hf_config
    return int(getattr(source, "config", source).get_text_config().vocab_size)


def _export(bridge: Any, chunks: list[Any]) -> Iterable[tuple[str, Any]]:
    for chunk in chunks:
        # Otherwise the other ranks' shares of the last step arrive only with the next forward pass.
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
    if hasattr(bridge, "export_hf_weights"):
        yield from bridge.export_hf_weights(chunks, cpu=False, show_progress=False)
    else:
        yield from bridge.export_weights(chunks)


def _check_arguments(bridge: Any, bucket_bytes: int, skip: Sequence[str]) -> None:
    if not hasattr(bridge, "export_hf_weights") and not hasattr(bridge, "export_weights"):
        raise UsageError(f"bridge must come from megatron-bridge's or mbridge's AutoBridge, not {type(bridge)}")
    if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
        raise UsageError(f"bucket_bytes must be a positive integer, not {bucket_bytes!r}")
    if not isinstance(skip, (list, tuple, set)) or not all(isinstance(pattern, str) for pattern in skip):
        raise UsageError(f"skip must be a list of name patterns, not {skip!r}")


class _Update:
    """A weight that does not fit is held back: SGLang would either pass over it or exit."""

    def __init__(self, engine: Engine, bridge: Any, chunks: list[Any], bucket_bytes: int, skip: Sequence[str]) -> None:
        self.engine, self.bridge, self.bucket_bytes, self.skip = engine, bridge, bucket_bytes, skip
        self.layout = engine.layout()
        self.is_tied = any(getattr(m, "share_embeddings_and_output_weights", False) for m in chunks[0].modules())
        self.waiting = {name for name in self.layout.weights if not matches_any(name, skip)}
        self.refused: list[str] = []
        self.held = 0

    def add(self, name: str, weight: Any) -> None:
        if matches_any(name, self.skip) or (self.is_tied and name in self.layout.tied):
            return
        self.waiting.discard(name)
        if name.endswith(_BY_TOKEN) and len(weight) > self.engine.vocabulary:
            weight = weight[: _vocabulary(self.bridge)]  # without the rows that Megatron adds to split it evenly
        if misfit := self._misfit(name, weight):
            self.refused.append(f"{name}: {misfit}")
            return
        self._hold(name, weight)
        if self.engine.may_not_tie and name.endswith("embed_tokens.weight") and "lm_head.weight" in self.layout.tied:
            self._hold("lm_head.weight", weight)

    def _hold(self, name: str, weight: Any) -> None:
        if self.held + weight.nbytes > self.bucket_bytes:
            self.send()
        self.engine.add(name, weight.detach())
        self.held += weight.nbytes
        if self.held >= self.bucket_bytes:
            self.send()

    def _misfit(self, name: str, weight: Any) -> str | None:
        if name in self.layout.tied:
            return "the engine ties it to another weight, and the Megatron model does not"
        if name not in self.layout.weights:
            return None if self.layout.is_optional(name) else "it has no such weight"
        shape = self.layout.weights[name].shape
        # Qwen3-VL's checkpoints hold the experts transposed, and transformers takes them either way.
        may_turn = self.engine.config.model_type == "qwen3_vl_moe" and ".experts." in name
        if weight.shape == shape or (may_turn and weight.mT.shape == shape):
            return None
        return f"its shape there is {list(shape)}, not {list(weight.shape)}"

    def send(self) -> None:
        if self.held:
            self.held = 0
            self.engine.send()

    def check(self, not_loaded: set[str]) -> None:
        # The engine's own report has other names, so it cannot be set against what was skipped or held back.
        missing = self.waiting or (set() if self.skip or self.refused else not_loaded)
        faults = {"The engine did not take these weights:": self.refused, "These parameters got no weight:": missing}
        if lines := [title + listed(names) for title, names in faults.items() if names]:
            advice = "To leave a weight out on both sides, pass skip=[NAME, ...]. Wildcards are allowed."
            raise RolloutError("\n".join(["the engine is only partly updated.", *lines, advice]))


def sync_weights(
    model: Any, bridge: Any, engine: Any, *, bucket_bytes: int = 256 * 2**20, skip: Sequence[str] = ()
) -> None:
    """Give `engine` the weights of a Megatron model, or of its list of pipeline chunks, and reset its caches.

    Call it on every rank, with `engine=None` on those that drive none. `engine` is a `vllm.LLM`, an `sglang.Engine`
    or a transformers model. A weight that is larger than `bucket_bytes` travels alone. `skip` has Hugging Face names,
    with shell wildcards, of weights that stay as they are. Raises `RolloutError` on every rank if any other weight
    does not fit an engine, or a parameter gets none.
    """
    together, update = Together(), None
    with together.attempt():
        chunks = chunks_of(model)
        _check_arguments(bridge, bucket_bytes, skip)
        if engine is not None:
            update = _Update(_engines.adapt(engine), bridge, chunks, bucket_bytes, skip)
    if not any(together.gather(update is not None)):
        raise UsageError("engine is None on every rank")

    not_loaded: set[str] = set()
    with together.attempt():
        if update:
            update.engine.begin(bucket_bytes)
    has_begun = update and not together.error
    try:
        together.gather()
        with torch.no_grad():
            for name, weight in _export(bridge, chunks):  # to its end whatever happens: it is collective
                if update and not together.error:
                    with together.attempt():
                        update.add(name, weight)
                del weight
            if update and not together.error:
                with together.attempt():
                    update.send()
    finally:
        if update and has_begun:
            with together.attempt():
                not_loaded = update.engine.end()
    with together.attempt():
        if update:
            update.check(not_loaded)
    together.gather()
