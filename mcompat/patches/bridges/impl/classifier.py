"""A critic's value head is the `score` layer of a transformers token classifier with one label."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from mcompat._together import from_every_rank, rank
from mcompat.errors import MCompatWarning, UsageError
from mcompat.hf_folder import CONFIG, read_json, write_json
from mcompat.patches.bridges.impl.shards import Source, Stream
from mcompat.value_head.head import head_of

WEIGHT, BIAS = "score.weight", "score.bias"
_TASK, _POLICY = "ForTokenClassification", "ForCausalLM"


def score_of(model: Any) -> dict[str, Any]:
    """The head under transformers' names, on every rank. Empty for a policy."""
    own = None
    if (head := head_of(model)) is not None:
        weight = head.value_weight.detach().cpu().clone()
        bias = weight.new_zeros(1) if head.value_bias is None else head.value_bias.detach().cpu().clone()
        own = {WEIGHT: weight, BIAS: bias}
    return next(filter(None, from_every_rank(own)), {})


def with_score(stream: Stream, source: Source, score: dict[str, Any]) -> tuple[Stream, Source]:
    """A critic has no output layer, and a policy that was loaded from a critic's folder has no score."""

    def weights() -> Iterator[Any]:
        yield from stream
        yield from score.items()

    def may_omit(name: str) -> bool:
        return (name.endswith("lm_head.weight") if score else name in (WEIGHT, BIAS)) or source.may_omit(name)

    return weights(), dataclasses.replace(source, may_omit=may_omit)


def _renamed(architectures: Any, old: str, new: str) -> list[str]:
    return [name.removesuffix(old) + new if name.endswith(old) else name for name in architectures or ()]


def as_policy(architectures: Any) -> list[str]:
    return _renamed(architectures, _TASK, _POLICY)


def describe(folder: Path, score: dict[str, Any]) -> None:
    """Make a critic's saved config say what the folder holds."""
    if rank() != 0 or not score:
        return
    config = read_json(folder / CONFIG)
    config.update(architectures=_renamed(config.get("architectures"), _POLICY, _TASK), classifier_dropout=0.0)
    config.update(id2label={"0": "LABEL_0"}, label2id={"LABEL_0": 0})
    write_json(folder / CONFIG, config)


def load_score(model: Any, stored: Collection[str], read: Callable[[str], Any], checkpoint: object) -> None:
    if WEIGHT not in stored:
        return
    weight, bias = read(WEIGHT), read(BIAS) if BIAS in stored else torch.zeros(1)
    head = head_of(model)
    # Only the last stage can tell, and all have to raise.
    own = None if head is None else head.obstacle(weight, bias) or ""
    found = [problem for problem in _from_every_stage(own) if problem is not None]
    if not found:
        message = f"{checkpoint} holds a classifier's {WEIGHT}. To load it, call mcompat.attach_value_head first."
        warnings.warn(message, MCompatWarning, stacklevel=2)
    for problem in filter(None, found):
        raise UsageError(f"cannot load {WEIGHT} of {checkpoint} into the value head: {problem}")
    if head is not None:
        head.assign(weight, bias)


def _from_every_stage(value: Any) -> list[Any]:
    from megatron.core import parallel_state

    if not parallel_state.is_initialized() or parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return [value]
    values = [None] * parallel_state.get_pipeline_model_parallel_world_size()
    torch.distributed.all_gather_object(values, value, group=parallel_state.get_pipeline_model_parallel_group())
    return values
