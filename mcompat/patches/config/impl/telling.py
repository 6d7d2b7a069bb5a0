"""Match a live model against the table of differences."""

from __future__ import annotations

from typing import Any

import torch

import mcompat
from mcompat.engine import warn_once
from mcompat.versions import matches
from mcompat.versions.differences import Difference, touching
from mcompat.versions.job import DEFAULTS, Job
from mcompat.versions.locate import installed
from mcompat.versions.table import CORE

# The call that the most differences touch.
_ANY_CALL = {
    "micro_batch_size": 2,
    "padding_mask": True,
    "labels": False,
    "position_embedding_type": "learned_absolute",
}


def _options(config: Any) -> dict[str, Any]:
    from megatron.core import parallel_state

    options = {name: getattr(config, name, None) for name in DEFAULTS}
    for name in ("mscale", "mscale_all_dim"):
        if getattr(type(config), name, None) is options[name] and options[name] == 0.707:  # the old default itself
            options[name] = None
    if parallel_state.model_parallel_is_initialized():
        options["data_parallel_size"] = parallel_state.get_data_parallel_world_size()
    return options


def _unremoved(job: Job) -> list[Difference]:
    rows = [row for row in touching(job, matches) if row.standing in ("aligned", "remains")]
    states = {status.id: status.state for status in mcompat.status()} if any(row.patch for row in rows) else {}
    return [row for row in rows if states.get(row.patch or "") not in ("applied", "pending", "not-needed")]


def of_options(options: dict[str, Any]) -> list[Difference]:
    job, found = Job(options), installed(CORE)
    rows = _unremoved(job)
    for row in rows:
        warn_once(
            f"mcompat: {row.id} touches this run on {CORE} {found and found.version}. {row.about(job)} {row.remedy}"
        )
    return rows


class _Watcher:
    """A forward pre-hook that looks once at each kind of training call."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.seen: set[tuple[Any, ...]] = set()

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
            return
        tokens: Any = args[0] if args else kwargs.get("input_ids")
        call = {
            "micro_batch_size": len(tokens) if torch.is_tensor(tokens) else 1,
            "padding_mask": kwargs.get("padding_mask") is not None,
            "labels": len(args) > 4 or kwargs.get("labels") is not None or not getattr(model, "post_process", True),
            "position_embedding_type": getattr(model, "position_embedding_type", None),
        }
        if (kind := tuple(call.values())) not in self.seen:
            self.seen.add(kind)
            of_options(self.options | call)


def of_model(model: Any) -> None:
    options = _options(model.config)
    told = of_options(options)
    if hasattr(model, "compute_language_model_loss") and _unremoved(Job(options | _ANY_CALL)) != told:
        model.register_forward_pre_hook(_Watcher(options), with_kwargs=True)
