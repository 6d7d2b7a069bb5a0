"""Save the selftest's model and its distributed optimizer in one process, and resume them in another."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from mcompat.selftest.layout import Layout
from mcompat.selftest.models import Trainer, initialize, make_model, make_trainer, random_tokens
from mcompat.selftest.passes import language_model_losses

_TOLERANCE = 1e-5


def _state(trainer: Trainer, is_loading: bool) -> dict[str, Any]:
    weights = trainer.model.module.sharded_state_dict()
    return {"model": weights, "optimizer": trainer.optimizer.sharded_state_dict(weights, is_loading=is_loading)}


def run(stage: str, folder: str) -> None:
    from megatron.core import dist_checkpointing

    torch.distributed.init_process_group("nccl", f"file://{folder}/{stage}-store", rank=0, world_size=1)
    initialize(Layout())
    trainer, tokens = make_trainer(make_model(), distributed_optimizer=True), random_tokens(4)
    checkpoint, expected = Path(folder, "checkpoint"), Path(folder, "losses.json")
    if stage == "save":
        language_model_losses(trainer, tokens, steps=2)
        checkpoint.mkdir()
        dist_checkpointing.save(_state(trainer, is_loading=False), str(checkpoint))
        expected.write_text(json.dumps(language_model_losses(trainer, tokens)))
        return
    loaded = dist_checkpointing.load(_state(trainer, is_loading=True), str(checkpoint))
    trainer.model.module.load_state_dict(loaded["model"])
    trainer.optimizer.load_state_dict(loaded["optimizer"])
    resumed, uninterrupted = language_model_losses(trainer, tokens), json.loads(expected.read_text())
    if not all(abs(one - other) <= _TOLERANCE for one, other in zip(resumed, uninterrupted, strict=True)):
        raise AssertionError(f"the resumed losses are {resumed}, and those of an uninterrupted run {uninterrupted}")
