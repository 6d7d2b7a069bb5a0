"""`vllm.LLM`, in this process or in processes of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mcompat.errors import RolloutError, UnsupportedError, UsageError
from mcompat.rollout._engines.base import Engine, Scored

_PLAIN_EXPERT_KERNELS = ("TRITON", "BATCHED_TRITON")


def _is_repacked(model: Any) -> bool:
    """Whether the kernels read something else than what `load_weights` writes."""
    for module in model.modules():
        experts = getattr(getattr(module, "quant_method", None), "unquantized_backend", None)
        # On a CPU these closures show that the experts are multiplied by torch.
        if experts and experts.name not in _PLAIN_EXPERT_KERNELS and not hasattr(module, "gate_up_linear"):
            return True
    return any(parameter.numel() == 0 for parameter in model.parameters())


# These three run in vLLM's workers.
def _begin(config: Any, model: Any) -> tuple[bool, list[str]]:
    by_layer = bool(config.quantization or config.use_mla or _is_repacked(model))
    # Layerwise reloading unties these while it lasts.
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    if by_layer:
        try:
            from vllm.model_executor.model_loader.reload import initialize_layerwise_reload
        except ImportError as error:
            raise Adapter.other_interface("layerwise reloading, which this model's kernels need") from error
        initialize_layerwise_reload(model)
    return by_layer, [name for name, _ in model.named_parameters() if name not in tied]


@torch.no_grad()
def _load(bucket: list[tuple[str, Any]], model: Any) -> list[str] | None:
    loaded = model.load_weights(bucket)
    return None if loaded is None else list(loaded)


def _end(config: Any, model: Any) -> None:
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    finalize_layerwise_reload(model, config)


class Adapter(Engine):
    package = "vllm"
    interface = (
        "apply_model",
        "generate(prompts, sampling_params, use_tqdm)",
        "reset_prefix_cache(reset_connector)",
        "reset_mm_cache",
        "llm_engine.reset_encoder_cache",
        "llm_engine.get_num_unfinished_requests",
        "llm_engine.vllm_config.model_config.hf_config",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._settings = engine.llm_engine.vllm_config
        model = self._settings.model_config
        self.config, self.dtype, self.trust_remote_code = model.hf_config, model.dtype, model.trust_remote_code
        self.longest = model.max_model_len - 1
        self._bucket: list[tuple[str, Any]] = []

    def _in_workers(self, function: Callable[..., Any], argument: Any) -> list[Any]:
        return list(self.engine.apply_model(functools.partial(function, argument)))

    def begin(self, bucket_bytes: int) -> None:
        from vllm import envs

        if self.engine.llm_engine.get_num_unfinished_requests():
            raise UsageError("vLLM has unfinished requests, which would go on with the old weights' keys and values")
        has_core = hasattr(self.engine.llm_engine, "model_executor")
        if not has_core and not envs.VLLM_ALLOW_INSECURE_SERIALIZATION:
            raise UsageError(
                "vLLM runs in another process and takes no pickled data. Before building it, set "
                "VLLM_ENABLE_V1_MULTIPROCESSING=0 to keep it in this one, or VLLM_ALLOW_INSECURE_SERIALIZATION=1"
            )
        executor = self._settings.parallel_config.distributed_executor_backend
        self._is_here = has_core and executor in ("uni", "external_launcher")
        reports = self._in_workers(_begin, self._settings.model_config)
        self._by_layer = any(by_layer for by_layer, _ in reports)
        self._waiting = [set(names) for _, names in reports]

    def add(self, name: str, weight: Any) -> None:
        # Pickling a view would send the whole of Megatron's buffer.
        self._bucket.append((name, weight if self._is_here else weight.to("cpu", copy=True)))

    def send(self) -> None:
        bucket, self._bucket = self._bucket, []
        for waiting, loaded in zip(self._waiting, self._in_workers(_load, bucket), strict=True):
            waiting -= set(waiting if loaded is None else loaded)

    def end(self) -> set[str]:
        if self._by_layer:
            self._in_workers(_end, self._settings.model_config)
        self.engine.reset_mm_cache()
        self.engine.llm_engine.reset_encoder_cache()
        if not self.engine.reset_prefix_cache(reset_connector=self._settings.kv_transfer_config is not None):
            raise RolloutError("vLLM could not reset its prefix cache, so it may use the old weights' keys and values")
        return set().union(*self._waiting)

    def score(self, sequences: list[list[int]]) -> list[Scored]:
        from vllm import SamplingParams

        if "logits" in self._settings.model_config.logprobs_mode:
            raise UnsupportedError("this vLLM engine's logprobs_mode gives logits, not log-probabilities")

        def generate(**wanted: int) -> Any:
            sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False, **wanted)
            return self.engine.generate([{"prompt_token_ids": row} for row in sequences], sampling, use_tqdm=False)

        results = []
        for sequence, cached, whole in zip(sequences, generate(logprobs=0), generate(prompt_logprobs=0), strict=True):
            tokens = [*sequence, *cached.outputs[0].token_ids]
            tables = [*whole.prompt_logprobs[1:], *cached.outputs[0].logprobs]
            results.append(Scored(tokens, [row[token].logprob for token, row in zip(tokens[1:], tables, strict=True)]))
        return results
