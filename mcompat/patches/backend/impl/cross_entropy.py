"""What `cross_entropy_fusion_impl="te"` calls. It keeps no fp32 copy of the logits."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.patches.attention.impl.triton_support import has_triton
from mcompat.patches.backend.impl.base import refuse_set


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Any, labels: Any, group: Any, ignored: int) -> Any:
        rows, ranks = logits.flatten(0, -2), 1 if group is None else group.size()
        counted = labels.flatten() != ignored
        columns = labels.flatten() - (0 if ranks == 1 else group.rank() * rows.shape[1])
        inside = columns.clamp(0, rows.shape[1] - 1)
        picked = torch.where(columns == inside, rows.gather(1, inside[:, None])[:, 0].float(), 0)
        if has_triton(rows.device):
            from mcompat.patches.backend.impl.cross_entropy_kernels import log_sum_exp

            total = log_sum_exp(rows)
        else:
            total = rows.float().logsumexp(1)
        if ranks > 1:
            shares = total.new_empty(ranks, 2, len(total))
            torch.distributed.all_gather(list(shares), torch.stack([total, picked]), group)
            total, picked = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
        ctx.save_for_backward(logits, total, columns, counted)
        return torch.where(counted, total - picked, 0).view(labels.shape).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None, None]:
        logits, total, columns, counted = ctx.saved_tensors
        rows, scale = logits.flatten(0, -2), gradient.flatten() * counted
        if has_triton(rows.device):
            from mcompat.patches.backend.impl.cross_entropy_kernels import overwrite_with_gradient

            overwrite_with_gradient(rows, total, columns, scale)
            # Any other node that needs the logits now raises, and does not read their gradient instead.
            torch.autograd.graph.increment_version(logits)
        else:
            is_label = torch.arange(rows.shape[1], device=rows.device) == columns[:, None]
            rows = ((rows - total[:, None]).exp_().sub_(is_label.float()) * scale[:, None]).to(rows.dtype)
        return rows.view(logits.shape), None, None, None


def parallel_cross_entropy(
    inp: Any,
    target: Any,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Any:
    refuse_set({"label_smoothing": label_smoothing, "reduce_loss": reduce_loss})
    return _CrossEntropy.apply(inp.contiguous(), target, dist_process_group, ignore_idx)
