"""Read the part of a checkpoint that is not sharded, always with `weights_only`."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from mcompat.distcp import allow_list, archive
from mcompat.distcp.archive import Extent
from mcompat.distcp.stored import COMMON_FILE, COMMON_KEY, INDEX, Checkpoint
from mcompat.engine import refuse
from mcompat.errors import UnsupportedError

# Names that another Python wrote, and what `weights_only` looks them up as.
_PYTHON_2 = {"__builtin__.xrange": "builtins.range"}
_MOVED_MODULES = {"pathlib._local": "pathlib"}


def _resolve(name: str, source: Extent) -> tuple[Any, str]:
    name = _PYTHON_2.get(name, name.replace("__builtin__.", "builtins."))
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(_MOVED_MODULES.get(module, module)), attribute), name
    except (ImportError, AttributeError):
        if name in allow_list.INTRODUCED and "CudaGraph" in attribute:
            # Megatron-LM saves them among its arguments. A release without the enum has no such option to restore.
            return lambda value: f"{attribute}({value})", name
        first = allow_list.INTRODUCED.get(name)
        refuse(f"Loading the {name} in {source}", why="it is not installed", since=first and "{}.{}".format(*first))


@contextlib.contextmanager
def allowing_harmless_types(source: Extent) -> Iterator[None]:
    """Extend torch's allow-list, for the moment, with the known harmless types that one archive names."""
    names = archive.read(source).names
    wanted: list[Any] = [_resolve(name, source) for name in sorted(names & allow_list.HARMLESS)]
    if "numpy.dtype" in names:
        import numpy

        # A dtype is built as `numpy.dtype`, and then has its state set as an instance of a subclass.
        wanted += {type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    present = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in wanted if entry not in present]):
        yield


def load_object(source: Extent) -> Any:
    """The value of a saved `ShardedObject`."""
    with allowing_harmless_types(source):
        try:
            return torch.load(io.BytesIO(source.read()), map_location="cpu", weights_only=True)[0]
        except pickle.UnpicklingError as error:
            names = allow_list.unlisted(archive.read(source).names)
            if not names:
                raise
            raise UnsupportedError(
                f"{source} names {', '.join(names)}, which `weights_only` does not allow. "
                "If you trust the checkpoint, pass them to torch.serialization.add_safe_globals before loading."
            ) from error


def embedded_common_state(folder: Any) -> Any:
    """The common state if it lies inside the checkpoint, or None."""
    if os.path.exists(os.path.join(folder, COMMON_FILE)) or not os.path.exists(os.path.join(folder, INDEX)):
        return None
    checkpoint = Checkpoint(folder)
    return load_object(checkpoint.objects[COMMON_KEY]) if checkpoint.embeds_common else None
