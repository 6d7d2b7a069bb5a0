"""Whether a checkpoint holds whole main weights, or only what the precision-aware optimizer keeps of them.

That optimizer keeps an int16 remainder for each bf16 weight. The formats that gather the state have been known to
cast those to float32, and then only their values tell.
"""

from __future__ import annotations

import array
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mcompat.distcp import archive
from mcompat.distcp.archive import Archive, Extent
from mcompat.distcp.optimizers import MAIN_WEIGHTS, OPTIMIZER_KEY, PARAMETER_STATE
from mcompat.distcp.stored import Checkpoint
from mcompat.distcp.tensors import StoredTensor
from mcompat.errors import UnsupportedError

_SAMPLE = 256  # elements
_GATHERED = re.compile(r"distributed\.dp_group_idx_\d+\.param_state/shard_0_1")


def _first_floats(elements: Extent) -> Sequence[float]:
    return array.array("f", elements._replace(length=min(elements.length, 4 * _SAMPLE)).read())


def _are_remainders(samples: Iterable[Sequence[float]]) -> bool | None:
    """None if all samples are small whole numbers, as remainders and some weights are before they have moved."""
    for sample in samples:
        if not all(value.is_integer() and abs(value) <= 0x8000 for value in sample):
            return False
        if any(abs(value) > 0x100 for value in sample):
            return True
    return None


def _start(tensor: StoredTensor) -> Extent:
    saved = archive.read(min(chunk for chunk in tensor.chunks if all(chunk.shape)).extent)
    try:
        return saved.tensor_bytes(saved.value)
    except UnsupportedError:  # it is transposed, and any of its elements will do
        return saved.members["data/0"]


def _starts_as(main: StoredTensor, weights: StoredTensor) -> bool:
    """For a whole number of a few bits, the bf16 is the float32's last two bytes."""
    return _start(main)._replace(length=4).read()[2:] == _start(weights)._replace(length=2).read()


def _gathered_main_weights(checkpoint: Checkpoint, scope: str | None) -> Iterator[Extent]:
    for key, source in checkpoint.objects.items():
        if (
            (match := OPTIMIZER_KEY.fullmatch(key))
            and _GATHERED.fullmatch(match["rest"])
            and scope in (None, match["scope"])
        ):
            saved = archive.read(source)
            buffers = gathered_buffers(saved)
            yield from sorted((saved.tensor_bytes(states["param"]) for states in buffers), key=lambda e: -e.length)


def gathered_buffers(saved: Archive) -> list[dict[Any, Any]]:
    """The states of each gradient buffer in an object of the format `dp_zero_gather_scatter`."""
    by_types = [by_type for index, by_type in (saved.value[0] or {}).items() if isinstance(index, int)]
    return [states for by_type in by_types for states in by_type.values()]


def holds_remainders(checkpoint: Checkpoint, scope: str | None = None) -> bool:
    """Of the optimizer whose keys start with `scope`, or of any. It reads a kilobyte or so."""
    mains = []
    for key, tensor in checkpoint.tensors.items():
        owner, match = OPTIMIZER_KEY.fullmatch(key), PARAMETER_STATE.fullmatch(key)
        if owner is None or scope not in (None, owner["scope"]):
            continue
        if tensor.dtype == "int16":
            return True
        if match and match["state"] in MAIN_WEIGHTS.values() and tensor.dtype == "float32" and all(tensor.shape):
            weights = checkpoint.tensors.get(match["parameter"])
            if weights is None or weights.dtype == "bfloat16":
                mains.append((tensor, weights))
    mains.sort(key=lambda pair: -math.prod(pair[0].shape))
    starts = itertools.chain((_start(main) for main, _ in mains), _gathered_main_weights(checkpoint, scope))
    found = _are_remainders(map(_first_floats, starts))
    return any(weights and not _starts_as(main, weights) for main, weights in mains) if found is None else found
