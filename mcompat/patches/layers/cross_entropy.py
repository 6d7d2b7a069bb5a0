"""Two uses of the vocabulary-parallel cross-entropy are wrong under tensor parallelism."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument

SMOOTHING, GATHERED = "label-smoothing-whole-vocabulary", "loss-of-gathered-logits"


def _group(given: Any) -> Any:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    return given or get_tensor_model_parallel_group()


def smooth_over_all_ranks(original: Function) -> Function:
    names = ("vocab_parallel_logits", "target", "label_smoothing", "tp_group")
    _, _, smoothing, _ = arguments = [Argument(original, name) for name in names]

    def vocab_parallel_cross_entropy(*args: Any, **kwargs: Any) -> Any:
        logits, target, share, group = (argument.get(args, kwargs) for argument in arguments)
        if not 0 < (share or 0) < 1 or (group := _group(group)).size() == 1:
            return original(*args, **kwargs)
        import torch

        corrected(SMOOTHING, "each tensor-parallel rank would smooth the labels over its own part of the vocabulary")
        # Smoothing adds a multiple of the target's logit less the mean logit. It comes first: the loss overwrites them.
        mine, rows = logits.shape[-1], logits.flatten(0, -2)
        size, column = mine * group.size(), target.flatten() - mine * group.rank()
        picked = rows[torch.arange(len(rows), device=rows.device), column.clamp(0, mine - 1)]
        margin = picked * ((column >= 0) & (column < mine)) - rows.sum(-1, dtype=torch.float32) / size
        torch.distributed.all_reduce(everyone := margin.detach().clone(), group=group)
        extra = (share * size / (size - 1) * (everyone + (margin - margin.detach()))).view(target.shape)
        result = original(*smoothing.set(args, kwargs, 0.0), **kwargs)
        return (result[0] + extra, *result[1:]) if isinstance(result, tuple) else result + extra

    return vocab_parallel_cross_entropy


def take_own_columns(original: Function) -> Function:
    def compute_language_model_loss(self: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        layer = getattr(self, "output_layer", None)
        mine = getattr(layer, "output_size_per_partition", None)
        if mine is not None and mine < logits.shape[-1] == layer.output_size:  # type: ignore[union-attr]
            corrected(GATHERED, "the loss of gathered logits would be too large by the log of the tensor-parallel size")
            logits = logits.split(mine, -1)[_group(getattr(layer, "tp_group", None)).rank()].contiguous()
        return original(self, labels, logits, *args, **kwargs)

    return compute_language_model_loss


PATCHES = (
    Patch(
        id=SMOOTHING,
        symptom="With label_smoothing, each tensor-parallel rank has another loss",
        when=on(">=0.11"),
        kind="correction",
        actions=[
            wrap(
                f"megatron.core.{package}.cross_entropy:vocab_parallel_cross_entropy",
                smooth_over_all_ranks,
                needed=has_parameter("label_smoothing"),
                when=on(releases),
            )
            for package, releases in (("tensor_parallel", "<0.21"), ("ops.loss", ">=0.21"))
        ],
        doc="""`vocab_parallel_cross_entropy` smooths the labels over this rank's part of the vocabulary alone.

        The loss and its gradient become those of one rank. The patch can go when Megatron sums over the ranks.
        """,
    ),
    Patch(
        id=GATHERED,
        symptom="With parallel_output=False and labels, the loss is too large by the log of the tensor-parallel size",
        when=on(">=0.11"),
        kind="correction",
        actions=[
            wrap(
                "megatron.core.models.common.language_module.language_module:LanguageModule.compute_language_model_loss",
                take_own_columns,
                confirm=mentions("vocab_parallel_cross_entropy"),
            )
        ],
        doc="""With `parallel_output=False` or `runtime_gather_output=True`, the loss takes whole logits for one rank's.

        Each rank passes its own columns. The patch can go when the model does not gather logits for its loss.
        """,
    ),
)
