"""The static inference context of later releases, built on the `InferenceParams` of 0.11."""

from __future__ import annotations

import abc
from typing import Any

from megatron.core.inference_params import InferenceParams

from mcompat.patches.inference.last_token import ConfigView


class BaseInferenceContext(abc.ABC):
    @abc.abstractmethod
    def is_static_batching(self) -> bool: ...

    def is_dynamic_batching(self) -> bool:
        return not self.is_static_batching()


class StaticInferenceContext(InferenceParams, BaseInferenceContext):
    materialize_only_last_token_logits = False  # as in 0.12, the nearest release
    config = ConfigView()

    @classmethod
    def from_config(cls, config: Any) -> StaticInferenceContext:
        return cls(config.inference_max_requests, config.inference_max_seq_length)

    def is_static_batching(self) -> bool:
        return True

    def is_decode_only(self) -> bool:
        return bool(self.decode_mode)

    def increment_sequence_len_offset(self, increment: int) -> None:
        self.sequence_len_offset += increment

    def increment_batch_size_offset(self, increment: int) -> None:
        self.batch_size_offset += increment

    def reset_batch_size_offset(self) -> None:
        self.batch_size_offset: int = 0

    def reset(self) -> None:
        self.current_batch_size = self.max_batch_size
        self.sequence_len_offset: int = 0
        self.reset_batch_size_offset()
        self.enable_prefill_mode()
