"""Multiply a checkpoint's 8-bit weights by their scales."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from mcompat import weights as declarations
from mcompat.engine import corrected
from mcompat.errors import UsageError
from mcompat.patches.bridges.impl.hf_config import text_config

_SCALES = ("_scale_inv", "_scale")  # both are factors, whatever the name says
_UNKNOWN = (".weight_zero_point", ".SCB")
_USUAL_BLOCK = (128, 128)


def _pairs(stored: Iterable[str]) -> dict[str, str]:
    """The name of each weight's scale."""
    names = set(stored)
    scales = ((name.removesuffix(end), name) for name in names for end in _SCALES if name.endswith(end))
    return {weight: scale for weight, scale in scales if weight in names}


class Scales:
    """True if the checkpoint has any."""

    def __init__(self, stored: Iterable[str], read: Callable[[str], Any], config: Any) -> None:
        names, self.read, self.config = set(stored), read, config
        self.of = _pairs(names)
        unknown = (name for name in names if name.endswith(_UNKNOWN) and f"{name.rpartition('.')[0]}.weight" in names)
        if first := min(unknown, default=None):
            why = f"the bridge would take the quantized weights for plain ones, and pass over {first}"
            declarations.reject_mismatches({"quantization_config": why})

    def __bool__(self) -> bool:
        return bool(self.of)

    def apply(self, name: str, weight: torch.Tensor, dtype: torch.dtype, bridge: str) -> torch.Tensor:
        # uint8 holds packed values, whose shape the bridge rejects.
        if name not in self.of or weight.element_size() > 1 or weight.dtype == torch.uint8:
            return weight
        corrected(f"{bridge}-quantized-weights", "8-bit weights would be loaded without their scales")
        scale = self.read(self.of[name]).to(weight.device, torch.float32)
        if scale.numel() > 1:
            scale = scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))
            for axis, block in self._blocks(name, weight.shape, scale.shape).items():
                scale = scale.repeat_interleave(block, axis).narrow(axis, 0, weight.shape[axis])
        return weight.float().mul_(scale).to(dtype)

    def check(self, folder: Path) -> None:
        """From the headers alone, so that a rank that reads no weights refuses too."""
        shapes, small = dict[str, list[int]](), []
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                shapes |= {name: part.get_shape() for name, part in parts.items()}
                small += [name for name, part in parts.items() if part.get_dtype().startswith(("F8", "I8"))]
        for name in sorted(self.of.keys() & small):
            self._blocks(name, shapes[name], shapes[self.of[name]])

    def _blocks(self, name: str, shape: Sequence[int], counts: Sequence[int]) -> dict[int, int]:
        """The size of a block, for each axis that has neither one scale nor one for each value."""
        counts = [*counts, *[1] * (len(shape) - len(counts))]
        axes = (axis for axis in (-2, -1)[-len(shape) :] if counts[axis] not in (1, shape[axis]))
        return {axis: self._block(name, axis, shape[axis], counts[axis]) for axis in axes}

    def _block(self, name: str, axis: int, size: int, count: int) -> int:
        parts = (getattr(part, "quantization_config", None) for part in (self.config, text_config(self.config)))
        settings: Any = next(filter(None, parts), {})
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
        stated = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        block = int(next(filter(None, stated), _USUAL_BLOCK)[axis])
        if math.ceil(size / block) != count:
            raise UsageError(
                f"{self.of[name]} has {count} scales for {size} values, which blocks of {block} do not fit"
            )
        return block


def _scales_of(hf_pretrained: Any, given: Any) -> Scales:
    """The checkpoint's, or those among the weights that the caller gives in its place."""
    source = getattr(getattr(hf_pretrained, "state", None), "source", None)
    stored, config = () if source is None else source.get_all_keys(), getattr(hf_pretrained, "config", hf_pretrained)
    if given is None:
        return Scales(stored, lambda name: hf_pretrained.state[name], config)

    def read(name: str) -> Any:
        if name not in given:
            raise UsageError(f"hf_state_dict has an 8-bit weight without its scale, {name}")
        return given[name]

    own = Scales(given, read, config)
    own.of = {**_pairs(stored), **own.of}
    return own


def scaling_tasks(tasks: Any, hf_pretrained: Any, given: Any = None) -> Any:
    """megatron-bridge's tasks. The scale comes last, so that the bridge's own dequantizing goes first."""
    if not (scales := _scales_of(hf_pretrained, given)):
        return tasks

    def convert(task: Any, weights: Any, module: Any) -> Any:
        names, scaled = task.mapping.hf_param, partial(scales.apply, bridge="megatron-bridge")
        if isinstance(weights, dict):
            weights = {key: scaled(names[key], weight, task.param_weight.dtype) for key, weight in weights.items()}
        elif isinstance(names, str) and weights is not None:
            weights = scaled(names, weights, task.param_weight.dtype)
        return task.mapping.hf_to_megatron(weights, module)

    def scaling(task: Any) -> Any:
        mapping = copy.copy(task.mapping)
        mapping.hf_to_megatron = partial(convert, task)
        return replace(task, mapping=mapping)

    return [task if task is None or task.param_weight is None else scaling(task) for task in tasks]
