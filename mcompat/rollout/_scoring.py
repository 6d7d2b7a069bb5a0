"""A Megatron model's log-probabilities, under any parallel layout."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mcompat.errors import UsageError


@contextmanager
def evaluating(models: Sequence[Any]) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def log_probs_of(tokens: Any, logits: Any) -> Any:
    targets = torch.as_tensor(tokens, device=logits.device)
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _round_up(number: int, step: int) -> int:
    return number + -number % step


def _own_positions(length: int) -> Any:
    from megatron.core import parallel_state

    size, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    positions = torch.arange(length, device=torch.cuda.current_device())
    return positions.view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


def score(chunks: list[Any], sequences: list[list[int]], vocabulary: int) -> dict[tuple[int, int], float]:
    """This rank's part of the log-probabilities, by the number of the sequence and the position of the token.

    Every rank passes the same sequences. Data-parallel ranks share them out, and still all run the same number of
    equally long ones, as expert parallelism and interleaved pipelines demand.
    """
    from megatron.core import parallel_state as state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    replicas, stages = state.get_data_parallel_world_size(), state.get_pipeline_model_parallel_world_size()
    group = (len(chunks) > 1 and chunks[0].config.microbatch_group_size_per_vp_stage) or stages
    numbers = range(_round_up(len(sequences), replicas * group))[state.get_data_parallel_rank() :: replicas]
    splits = 2 * state.get_context_parallel_world_size() * state.get_tensor_model_parallel_world_size()
    length = _round_up(max(map(len, sequences)) - 1, splits)
    positions = _own_positions(length)
    # megatron-bridge's Qwen3-VL takes whole sequences, and splits them once the pictures are in.
    given = torch.arange(length).to(positions) if hasattr(chunks[0].config, "vision_dp_when_cp") else positions
    is_split = any(getattr(module, "parallel_output", False) for module in chunks[-1].modules())
    outputs: list[tuple[int, Any]] = []

    def collect(number: int, targets: Any, logits: Any, non_loss_data: bool) -> None:
        logits = gather_from_tensor_model_parallel_region(logits) if is_split else logits
        fits = logits.shape[-1] >= vocabulary  # Megatron may have padded it
        outputs.append((number, log_probs_of(targets, logits[0, :, :vocabulary]) if fits else None))

    def forward(remaining: Iterator[int], chunk: Any) -> Any:
        number = next(remaining)
        row = sequences[number] if number < len(sequences) else []
        tokens, targets = (positions.new_tensor(part + [0] * (length - len(part))) for part in (row[:-1], row[1:]))
        output = chunk(input_ids=tokens[None, given], position_ids=given[None], attention_mask=None)
        return output, functools.partial(collect, number, targets[positions])

    with evaluating(chunks):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(numbers) for _ in chunks],
            model=chunks,
            num_microbatches=len(numbers),
            seq_length=length,
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )
    if any(values is None for _, values in outputs):
        raise UsageError(f"the model gives fewer logits than the engine's {vocabulary}; is it a critic?")
    return {
        (number, position): value
        for number, values in outputs
        for position, value in zip((positions + 1).tolist(), values.tolist(), strict=True)
        if number < len(sequences) and position < len(sequences[number])
    }
