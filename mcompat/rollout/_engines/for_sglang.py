"""`sglang.Engine`, whose processes map each bucket as one shared tensor."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import RolloutError, UnsupportedError, UsageError
from mcompat.rollout._engines.base import Engine, Scored


class Adapter(Engine):
    package = "sglang"
    may_not_tie = True
    interface = (
        "update_weights_from_tensor(named_tensors, load_format, flush_cache)",
        "generate(input_ids, sampling_params, return_logprob, logprob_start_len)",
        "flush_cache",
        "server_args.tp_size",
        "tokenizer_manager.model_config.hf_config",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        model = engine.tokenizer_manager.model_config
        self.config, self.dtype = model.hf_config, model.dtype
        self.trust_remote_code = engine.server_args.trust_remote_code
        self._buffer: Any = None
        self._entries: list[Any] = []

    def begin(self, bucket_bytes: int) -> None:
        try:
            from sglang.srt.utils import MultiprocessingSerializer
            from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorMetadata
        except ImportError as error:
            raise self.other_interface("flattened buckets") from error
        if quantization := self.engine.tokenizer_manager.model_config.quantization:
            raise UnsupportedError(
                f"SGLang does not quantize the weights of an update, and this one has {quantization}"
            )
        if not self.engine.flush_cache().success:
            raise UsageError("SGLang has unfinished requests, which would go on with the old weights' keys and values")
        self._entry, self._serialize = FlattenedTensorMetadata, MultiprocessingSerializer.serialize
        self._bucket_bytes = bucket_bytes
        self._elements_left = sum(weight.numel() for weight in self.layout().weights.values())

    def _allocate(self, first: Any) -> Any:
        """SGLang's own bucket would hold each weight twice, and on a CPU copy it again into shared memory."""
        size = max(first.nbytes, min(self._bucket_bytes, self._elements_left * first.itemsize))
        if first.is_cpu:
            return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
        return torch.empty(size, dtype=torch.uint8, device=first.device)

    def add(self, name: str, weight: Any) -> None:
        start = self._entries[-1].end_idx if self._entries else 0
        start += -start % weight.itemsize
        if self._buffer is not None and start + weight.nbytes > len(self._buffer):
            self.send()
            self._buffer, start = None, 0
        if self._buffer is None:
            self._buffer = self._allocate(weight)
        end = start + weight.nbytes
        self._buffer[start:end].view(weight.dtype).view(weight.shape).copy_(weight)
        self._entries.append(self._entry(name, weight.shape, weight.dtype, start, end, weight.nbytes))
        self._elements_left -= weight.numel()

    def send(self) -> None:
        if not self._entries:
            return
        bucket = {"flattened_tensor": self._buffer, "metadata": self._entries}
        self._entries = []
        if not self._buffer.is_cpu:
            torch.cuda.current_stream(self._buffer.device).synchronize()
        copies = [self._serialize(bucket) for _ in range(self.engine.server_args.tp_size)]
        success, message = self.engine.update_weights_from_tensor(copies, "flattened_bucket", flush_cache=False)
        if not success:
            raise RolloutError(f"SGLang refused the update: {message}")
        # On a GPU the engine may still be reading when it answers.
        if not self._buffer.is_cpu or len(self._buffer) > self._bucket_bytes:
            self._buffer = None

    def end(self) -> set[str]:
        if not self.engine.flush_cache().success:
            raise RolloutError("SGLang could not flush its cache, so it may use the old weights' keys and values")
        return set()  # it reports nothing

    def score(self, sequences: list[list[int]]) -> list[Scored]:
        def generate(start: int) -> list[Any]:
            sampling = {"temperature": 0, "max_new_tokens": 1}
            replies = self.engine.generate(
                input_ids=sequences, sampling_params=sampling, return_logprob=True, logprob_start_len=start
            )
            return [reply["meta_info"] for reply in replies]

        results = []
        for sequence, cached, whole in zip(sequences, generate(-1), generate(0), strict=True):
            [(last, token, _)] = cached["output_token_logprobs"]
            earlier = [log_prob for log_prob, *_ in whole["input_token_logprobs"][1:]]
            results.append(Scored([*sequence, token], [*earlier, last]))
        return results
