"""Forward passes and training steps through Megatron's schedule. Every rank gives and gets the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mcompat.selftest.models import VOCABULARY, Trainer

# Takes the model's output and a function that cuts this rank's part out of a [batch, sequence] tensor.
TokenLosses = Callable[[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor]
Forward = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]

_MICRO_BATCHES = 2


def causal_mask(length: int) -> torch.Tensor:
    return torch.ones(1, 1, length, length, dtype=torch.bool).triu(1).cuda()


def padded_forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor, **keywords: Any) -> torch.Tensor:
    from megatron.core import parallel_state

    whole_sequence = parallel_state.get_context_parallel_world_size() == 1
    return model(tokens, positions, causal_mask(tokens.shape[1]) if whole_sequence else None, **keywords)


def packed_forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The same sequences, end to end in one row."""
    from megatron.core.packed_seq_params import PackedSeqParams

    length = tokens.shape[1] * model.config.context_parallel_size
    starts = length * torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device)
    packing = PackedSeqParams("thd", starts, starts, max_seqlen_q=length, max_seqlen_kv=length)
    output = model(tokens.reshape(1, -1), positions.flatten(-2).unsqueeze(-2), None, packed_seq_params=packing)
    return output.view(*tokens.shape, -1) if getattr(model, "module", model).post_process else output


def multimodal_forward(forward: Forward, model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`forward` with three positions a token, which differ between sequences. Every rank gives those of all tokens."""
    from megatron.core import parallel_state

    first_tokens = tokens[:, :1].contiguous()
    group = parallel_state.get_context_parallel_group()
    torch.distributed.broadcast(first_tokens, torch.distributed.get_global_rank(group, 0), group)
    steps = torch.arange(tokens.shape[1] * group.size(), device=tokens.device)
    return forward(model, tokens, torch.stack([steps * (first_tokens + axis) % 7 for axis in (1, 2, 3)]))


def own_rows(count: int) -> torch.Tensor:
    from megatron.core import parallel_state

    parts = torch.arange(count).chunk(parallel_state.get_data_parallel_world_size())
    return parts[parallel_state.get_data_parallel_rank()].cuda()


def _own_positions(length: int) -> torch.Tensor:
    """Context parallelism gives each rank one early and one late piece of a sequence."""
    from megatron.core import parallel_state

    rank = parallel_state.get_context_parallel_rank()
    pieces = torch.arange(length).chunk(2 * parallel_state.get_context_parallel_world_size())
    return torch.cat([pieces[rank], pieces[-1 - rank]]).cuda()


def sum_over_ranks(part: torch.Tensor) -> torch.Tensor:
    """Add up the ranks' parts, counting the copies on tensor-parallel ranks once."""
    from megatron.core import parallel_state

    torch.distributed.all_reduce(part)
    return part / parallel_state.get_tensor_model_parallel_world_size()


def _whole_vocabulary(output: torch.Tensor) -> torch.Tensor:
    """Logits are split over the tensor-parallel ranks; a critic's values are not."""
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    return output if output.shape[-1] == 1 else gather_from_tensor_model_parallel_region(output)


def _run_schedule(model: Any, tokens: torch.Tensor, forward: Forward, finish: Callable[..., Any], train: bool) -> None:
    from megatron.core.pipeline_parallel import get_forward_backward_func

    micro_batches = own_rows(len(tokens)).chunk(_MICRO_BATCHES)
    positions = _own_positions(tokens.shape[1])

    def forward_step(iterator: Any, model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
        rows = next(iterator)
        part = (rows[:, None], positions)
        return forward(model, tokens[part], positions.expand(len(rows), -1)), functools.partial(finish, part)

    packed = packed_forward in (forward, *getattr(forward, "args", ()))
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(micro_batches),
        model=[model],
        num_microbatches=len(micro_batches),
        seq_length=tokens.shape[1] * (len(micro_batches[0]) if packed else 1),
        micro_batch_size=1 if packed else len(micro_batches[0]),
        forward_only=not train,
        collect_non_loss_data=not train,
    )


@torch.no_grad()
def outputs(
    model: Any, tokens: torch.Tensor, width: int = VOCABULARY, forward: Forward = padded_forward
) -> torch.Tensor:
    """The logits, or with `width=1` a critic's values, of the whole batch."""
    whole = torch.zeros(*tokens.shape, width, device=tokens.device)

    def collect(part: Any, output: torch.Tensor, non_loss_data: bool = True) -> None:
        whole[part] = _whole_vocabulary(output)

    _run_schedule(model, tokens, forward, collect, train=False)
    return sum_over_ranks(whole)


def train_step(
    trainer: Trainer,
    tokens: torch.Tensor,
    token_losses: TokenLosses,
    forward: Forward = padded_forward,
    step_arguments: tuple[Any, ...] = (),
) -> float:
    """One optimizer step on the mean of `token_losses`, which it returns."""
    total = torch.zeros((), device=tokens.device)

    def loss(part: Any, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        share = token_losses(_whole_vocabulary(output).float(), lambda whole: whole[part]).sum() / tokens.numel()
        total.add_(share.detach())
        # Releases count tokens differently under context parallelism. A count of zero leaves the sum as it is.
        return share, torch.zeros((), dtype=torch.int, device=tokens.device), {}

    trainer.model.zero_grad_buffer()
    trainer.optimizer.zero_grad()
    _run_schedule(trainer.model, tokens, forward, loss, train=True)
    trainer.optimizer.step(*step_arguments)
    return float(sum_over_ranks(total))


def log_probabilities(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, chosen[..., None]).squeeze(-1)


def language_model_losses(trainer: Trainer, tokens: torch.Tensor, steps: int = 3, **how: Any) -> list[float]:
    def token_losses(logits: torch.Tensor, own: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return -log_probabilities(logits, own(tokens.roll(-1, 1)))

    return [train_step(trainer, tokens, token_losses, **how) for _ in range(steps)]
