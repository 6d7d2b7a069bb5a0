"""Write a plan out, a piece at a time: memory does not grow with the size of a tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mcompat.distcp import archive, pickles
from mcompat.distcp.archive import Archive, Extent
from mcompat.distcp.integrity import MANIFEST, Checks, sha256
from mcompat.distcp.plan import Part, Plan, PlannedTensor
from mcompat.distcp.stored import COMMON_FILE, COMMON_KEY, CONFIG, INDEX, SHAPE_RECORD
from mcompat.distcp.tensors import Shape
from mcompat.errors import UsageError

_TYPES = "torch.distributed.checkpoint.metadata"
_WRITE_BEHIND = 32 * 1024 * 1024

Item = Extent | Archive | Part
Place = tuple[str, Shape | None, int | None]  # a key, and for a tensor's part its offset and its number


def _size(shape: Shape) -> pickles.Symbol:
    return pickles.symbol("torch", "Size")(tuple(shape))


def _sources(item: Item) -> list[Extent]:
    return item.sources if isinstance(item, Part) else [item.source if isinstance(item, Archive) else item]


def _entry(tensor: PlannedTensor) -> pickles.Symbol:
    chunks = [
        pickles.instance(_TYPES, "ChunkStorageMetadata", offsets=_size(part.offset), sizes=_size(part.shape))
        for part in tensor.parts
    ]
    size = _size(tensor.stored_shape)
    return pickles.instance(_TYPES, "TensorStorageMetadata", properties=tensor.properties, size=size, chunks=chunks)


class Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._objects = plan, dict(plan.objects)
        self._embeds_common = plan.target >= (0, 19)
        if self._embeds_common:
            self._objects[COMMON_KEY] = dataclasses.replace(plan.common, value=[plan.common.value])
        items: list[tuple[Place, Item]] = [((key, None, None), item) for key, item in self._objects.items()]
        for key, tensor in plan.tensors.items():
            items += [((key, part.offset, number), part) for number, part in enumerate(tensor.parts)]
        # Each item stays in the file of its first source, so the files keep their number and about their sizes.
        self._shards: dict[str, list[tuple[Place, Item]]] = defaultdict(list)
        for place, item in sorted(items, key=lambda pair: _sources(pair[1])[0]):
            name = _sources(item)[0].path.name
            self._shards["__0_0.distcp" if name == COMMON_FILE else name].append((place, item))
        self._others = list(self._other_files())
        self.size = sum(source.length for _, item in items for source in _sources(item))
        self.size += sum(path.stat().st_size for path in self._others if path.is_file())

    def _other_files(self) -> Iterator[Path]:
        """Whatever the program keeps beside the checkpoint."""
        source = self._plan.source
        own = {extent.path for _, extent in source.extents()}
        own |= {source.folder / name for name in (CONFIG, INDEX, COMMON_FILE, MANIFEST, *self._shards)}
        for path in sorted(set(source.folder.rglob("*")) - own):
            if not path.is_dir() and not path.is_file():
                raise UsageError(f"{path} is neither a file nor a folder, so it cannot be copied")
            yield path

    def write(self, folder: Path, advance: Callable[[int], object]) -> None:
        """`advance` is told the number of bytes that each step copied."""
        self._advance = advance
        # New checksums must not vouch for bytes that the old ones would have rejected.
        self._checks = Checks(self._plan.source, with_data=True)
        storage = {}
        for name, items in self._shards.items():
            storage.update(self._write_shard(folder / name, items))
        for path in self._others:
            self._copy(path, folder / path.relative_to(self._plan.source.folder))
        config: dict[str, Any] = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        if not self._embeds_common:
            config.update(common_backend="torch", common_backend_version=1)
            self._checks.record("the common state", self._plan.common.source)
            with open(folder / COMMON_FILE, "xb") as file:
                archive.write(file, self._plan.common.value, archive.portable_members(self._plan.common))
        (folder / INDEX).write_bytes(pickles.dumps(self._index(storage), protocol=4))
        (folder / CONFIG).write_text(json.dumps(config))  # this file marks a folder as a checkpoint
        self._plan.notes += [f"not checked: {what}" for what in self._checks.not_done]
        if self._checks.has_manifest:
            files = {path.name: sha256(path) for path in sorted(folder.iterdir()) if path.is_file()}
            (folder / MANIFEST).write_text(json.dumps({"algorithm": "sha256", "files": files}, indent=2))

    def _counted(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        for extent in extents:
            for piece in extent.pieces():
                yield piece
                self._advance(len(piece))

    def _copy(self, path: Path, copy: Path) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            with open(copy, "xb") as file:
                file.writelines(self._counted([Extent.whole(path)]))
        elif path.is_symlink():
            copy.symlink_to(path.resolve())
        else:
            copy.mkdir(exist_ok=True)

    def _write_shard(self, path: Path, items: list[tuple[Place, Item]]) -> dict[Place, Extent]:
        written, started = {}, 0
        with open(path, "xb") as file:
            for place, item in items:
                start = file.tell()
                self._write_item(file, place[0], item)
                written[place] = Extent(path, start, file.tell() - start)
                if file.tell() - started >= _WRITE_BEHIND:
                    # Linux starts writing these pages out, so that the disk works while we do.
                    with contextlib.suppress(AttributeError, OSError):
                        os.posix_fadvise(file.fileno(), started, file.tell() - started, os.POSIX_FADV_DONTNEED)
                    started = file.tell()
        return written

    def _write_item(self, file: IO[bytes], key: str, item: Item) -> None:
        for source in _sources(item):
            self._checks.record(key, source)
        if isinstance(item, Archive):
            archive.write(file, item.value, archive.portable_members(item))
            self._advance(item.source.length)
        elif isinstance(item, Extent) or item.is_unchanged:
            file.writelines(self._counted(_sources(item)))
        else:
            self._write_part(file, key, item)

    def _write_part(self, file: IO[bytes], key: str, part: Part) -> None:
        saved = [archive.read(source) for source in part.sources]
        for one in saved:
            self._plan.require_listed(one.names, f"{key} in {one.source}")
        elements = [one.tensor_bytes(one.value) for one in saved]
        count, kinds = sum(math.prod(one.value.args[2]) for one in saved), {one.value.args[0].kind for one in saved}
        if count != math.prod(part.shape) or len(kinds) > 1:
            raise UsageError(f"{key} in {part.sources[0]} is not the tensor that the index describes")
        length = sum(extent.length for extent in elements)
        members = {
            name: member for name, member in archive.portable_members(saved[0]).items() if not name.startswith("data/")
        }
        members["data/0"] = (length, self._counted(elements))
        archive.write(file, archive.reshaped(saved[0].value, part.shape), members)
        self._advance(sum(source.length for source in part.sources) - length)

    def _index(self, storage: dict[Place, Extent]) -> pickles.Symbol:
        plan, locations = self._plan, {}
        for (key, offset, number), extent in storage.items():
            place = {"fqn": key, "index": number, **({} if offset is None else {"offset": _size(offset)})}
            locations[pickles.instance(_TYPES, "MetadataIndex", **place)] = pickles.instance(
                "torch.distributed.checkpoint.filesystem",
                "_StorageInfo",
                relative_path=extent.path.name,
                offset=extent.offset,
                length=extent.length,
            )
        entries = {key: pickles.instance(_TYPES, "BytesStorageMetadata") for key in self._objects}
        entries.update({key: _entry(tensor) for key, tensor in plan.tensors.items()})
        fields = {name: plan.source.index.state.get(name) for name in ("planner_data", "version")}
        if plan.target < (0, 16):
            shapes = {key: tensor.unflattened_shape for key, tensor in plan.tensors.items()}
            fields["mcore_data"] = {
                key: {} if shape is None else {SHAPE_RECORD: shape} for key, shape in shapes.items()
            }
        kind = ("megatron.core.dist_checkpointing.strategies.torch", "MCoreMetadata")
        module, name = kind if plan.target == (0, 15) else (_TYPES, "Metadata")
        return pickles.instance(
            module, name, state_dict_metadata=entries, storage_data=locations, storage_meta=None, **fields
        )
