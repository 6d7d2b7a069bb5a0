"""Sample sequences token by token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mcompat.selftest.models import LENGTH, PROMPT, VOCABULARY, make_config, make_model, random_tokens
from mcompat.selftest.passes import causal_mask, outputs, own_rows, sum_over_ranks

# Gives the logits for position `end`, from the tokens before it.
NextLogits = Callable[[torch.Tensor, int], torch.Tensor]


def make_rollout_model() -> Any:
    # A single new token cannot be split along the sequence.
    return make_model(make_config(sequence_parallel=False)).eval()


def with_cache(model: Any, batch_size: int) -> NextLogits:
    from megatron.core import parallel_state
    from megatron.core.inference.contexts import StaticInferenceContext

    rows = own_rows(batch_size)
    context = StaticInferenceContext(len(rows), LENGTH)

    def next_logits(tokens: torch.Tensor, end: int) -> torch.Tensor:
        start = context.sequence_len_offset
        if not model.pre_process:
            hidden = torch.empty(end - start, len(rows), model.config.hidden_size, device=tokens.device)
            torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        output = model(
            tokens[rows, start:end],
            torch.arange(start, end, device=tokens.device).expand(len(rows), -1),
            causal_mask(end) if start == 0 else None,
            inference_context=context,
            runtime_gather_output=True,
        )
        context.sequence_len_offset = end
        logits = torch.zeros(batch_size, VOCABULARY, device=tokens.device)
        if model.post_process:
            logits[rows] = output[:, -1]
        else:
            torch.distributed.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
        return sum_over_ranks(logits)

    return next_logits


def without_cache(model: Any) -> NextLogits:
    return lambda tokens, end: outputs(model, tokens)[:, end - 1]


@torch.no_grad()
def sample(next_logits: NextLogits, batch_size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequences, and the logits that each generated token was drawn from."""
    tokens = random_tokens(batch_size, seed=seed)
    # Noise from a CPU generator gives the same draws on every device and layout.
    noise = torch.rand(batch_size, LENGTH, VOCABULARY, generator=torch.Generator().manual_seed(seed + 10_000))
    gumbel = -(-noise.log()).log().cuda()
    history = []
    for position in range(PROMPT, LENGTH):
        history.append(next_logits(tokens, position))
        tokens[:, position] = (history[-1] + gumbel[:, position]).argmax(-1)
    return tokens, torch.stack(history, 1)
