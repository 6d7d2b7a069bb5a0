"""A checkpoint folder: its index, its common state, and whether its files are all there."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcompat.distcp import archive, pickles
from mcompat.distcp.archive import Archive, Extent
from mcompat.distcp.optimizers import PARAMETER_STATE
from mcompat.distcp.tensors import Chunk, StoredTensor
from mcompat.errors import UnsupportedError, UsageError

CONFIG = "metadata.json"
INDEX = ".metadata"
COMMON_FILE = "common.pt"
COMMON_KEY = "common_state/shard_0_1"  # where the common state lies from 0.19
SHAPE_RECORD = "nd_reformulated_orig_global_shape"


class Checkpoint:
    """Reads the index at once, and everything else on use. Nothing that a pickle names is imported or called."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._check_backend()
        index, self.index_names = pickles.loads(self._file(INDEX).read(), self.folder / INDEX)
        self.index = index
        if not isinstance(index, pickles.Symbol) or not isinstance(index.state, dict):
            found = index.name if isinstance(index, pickles.Symbol) else type(index).__name__
            raise UsageError(f"{self.folder / INDEX} is not the index of a distributed checkpoint, but a {found}")
        self.keys = self._from_index(lambda state: state["state_dict_metadata"].keys())

    def _file(self, name: str) -> Extent:
        if not (self.folder / name).is_file():
            raise UsageError(f"{self.folder / name} is missing")
        return Extent.whole(self.folder / name)

    def _check_backend(self) -> None:
        if not self.folder.is_dir():
            raise UsageError(f"{self.folder} is not a folder")
        if not (self.folder / CONFIG).exists():
            why = "this is no distributed checkpoint, or its save was cut off"
            raise UsageError(f"{self.folder / CONFIG} is missing; {why}")
        try:
            config = json.loads(self._file(CONFIG).read())
            layout = config["sharded_backend"], config.get("sharded_backend_version", 1)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.folder / CONFIG} is damaged: {error!r}") from error
        if layout != ("torch_dist", 1):
            raise UnsupportedError(
                f"{self.folder} has the layout {layout[0]!r}, version {layout[1]}; only 'torch_dist' 1 is known"
            )

    def _from_index(self, read: Any) -> Any:
        try:
            return read(self.index.state)
        except (AttributeError, LookupError, TypeError) as error:
            raise UsageError(f"{self.folder / INDEX} has an unknown layout: {error!r}") from error

    def _locate(self, state: dict[str, Any]) -> dict[tuple[str, Any], Extent]:
        extents, paths = {}, {}
        for place, storage in state["storage_data"].items():
            key, offset, name = place.state["fqn"], place.state.get("offset"), storage.state["relative_path"]
            if storage.state.get("transform_descriptors"):
                raise UnsupportedError(f"{key} is stored through {storage.state['transform_descriptors']}")
            if name not in paths:
                if Path(name).name != name or name == "..":
                    raise UsageError(f"{self.folder / INDEX} refers to {name}, which is not a file of the checkpoint")
                paths[name] = self.folder / name
            extent = Extent(paths[name], storage.state["offset"], storage.state["length"])
            extents[key, offset and offset.args[0]] = extent
        return extents

    def _describe(self, state: dict[str, Any]) -> tuple[dict[str, StoredTensor], dict[str, Extent]]:
        extents, records = self._locate(state), state.get("mcore_data") or {}
        tensors, objects = {}, {}
        for key, entry in state["state_dict_metadata"].items():
            if entry.name.endswith(".BytesStorageMetadata"):
                objects[key] = extents[key, None]
                continue
            boxes = [(chunk.state["offsets"].args[0], chunk.state["sizes"].args[0]) for chunk in entry.state["chunks"]]
            shape = records.get(key, {}).get(SHAPE_RECORD)
            tensors[key] = StoredTensor(
                key,
                entry.state["properties"],
                entry.state["size"].args[0],
                [Chunk(offset, size, extents[key, offset]) for offset, size in boxes],
                shape.args[0] if isinstance(shape, pickles.Symbol) else shape,
            )
        if not self.has_shape_records:
            _recover_shapes(tensors)
        return tensors, objects

    @functools.cached_property
    def _contents(self) -> Any:
        return self._from_index(self._describe)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self._contents[0]  # type: ignore[no-any-return]

    @property
    def objects(self) -> dict[str, Extent]:
        return self._contents[1]  # type: ignore[no-any-return]

    @property
    def has_shape_records(self) -> bool:
        return self.index.state.get("mcore_data") is not None

    @property
    def embeds_common(self) -> bool:
        return COMMON_KEY in self.keys and not (self.folder / COMMON_FILE).exists()

    @functools.cached_property
    def common_archive(self) -> Archive:
        return archive.read(self.objects[COMMON_KEY] if self.embeds_common else self._file(COMMON_FILE))

    @property
    def common(self) -> dict[Any, Any]:
        """The state that is not sharded, with symbols for whatever is not a plain value."""
        value = self.common_archive.value
        value = value[0] if self.embeds_common and isinstance(value, list) and value else value
        if not isinstance(value, dict):
            raise UsageError(f"{self.common_archive.source} does not hold a state dictionary")
        return value

    def extents(self) -> Iterator[tuple[str, Extent]]:
        yield from self.objects.items()
        yield from ((key, chunk.extent) for key, tensor in self.tensors.items() for chunk in tensor.chunks)

    def damage(self) -> list[str]:
        """One line for each file that is missing or too short."""
        ends: dict[Path, tuple[int, str]] = {}
        for key, extent in self.extents():
            ends[extent.path] = max(ends.get(extent.path, (0, key)), (extent.offset + extent.length, key))
        found = (
            []
            if self.embeds_common or (self.folder / COMMON_FILE).is_file()
            else [f"{self.folder / COMMON_FILE} is missing"]
        )
        for path, (end, key) in sorted(ends.items()):
            if not path.is_file():
                found.append(f"{path} is missing; it holds {key}")
            elif (size := path.stat().st_size) < end:
                found.append(f"{path} is truncated: it has {size} of {end} bytes, and {key} is cut off")
        return found

    def check(self) -> None:
        """Raise an error that names the damage, if there is any."""
        if found := self.damage():
            raise UsageError("; ".join(found[:5]) + (f"; and {len(found) - 5} more" if found[5:] else ""))
        _ = self.common


def _recover_shapes(tensors: dict[str, StoredTensor]) -> None:
    """torch 2.9 drops the shape records when it saves. A parameter's state has the shape of the parameter."""
    for key, tensor in tensors.items():
        if match := PARAMETER_STATE.fullmatch(key):
            weights = tensors.get(match["parameter"])
            if weights and len(tensor.stored_shape) == len(weights.stored_shape) + 1:
                tensor.unflattened_shape = weights.stored_shape
        elif ".bucket_idx_" in key and len(tensor.stored_shape) == 2:
            tensor.unflattened_shape = (math.prod(tensor.stored_shape),)
