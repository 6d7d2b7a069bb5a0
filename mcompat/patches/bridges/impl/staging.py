"""Write a model folder so that, whenever the process dies, it holds the old model or the new one and never a mix.

Files are written to a hidden folder inside the target, and then moved. Readers find the weights through one file, the
index or `model.safetensors`, so replacing that file switches from the old weights to the new.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcompat._together import rank, together
from mcompat.errors import UsageError
from mcompat.hf_folder import CONFIG, INDEX, SINGLE, read_json, weight_files, write_json

_STAGING = ".mcompat-unfinished"
_INTERIM = "interim-"  # a new shard's name while the old model still has a shard of its own name
_CONFIGS = (CONFIG, "adapter_config.json")
_OF_ONE_SAVE = ("model-*-of-*.safetensors", f"{_INTERIM}*.safetensors", "modelopt_*")


@contextlib.contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the folder to write to in the place of `path`. Call on every rank; a failure is raised on all."""
    target = Path(path)
    if target.name == _STAGING:
        # Inside another save. A rank that has failed in that one meets the others here.
        with together(f"save {target.parent}"):
            pass
        yield target
        return
    folder, existed, what = target / _STAGING, target.exists(), f"save {target}"
    try:
        with together(what):
            if rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)  # what a killed save left
                folder.mkdir(parents=True)
        with together(what):
            yield folder
        with together(what):
            if rank() == 0:
                _commit(folder, target)
                shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        if rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):
                    target.rmdir()
        raise


def _commit(folder: Path, target: Path) -> None:
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    shards = set(weight_files(folder).values()) if INDEX in files else set()
    if lost := sorted(shards - set(files)):
        raise UsageError(f"rank 0 cannot see {', '.join(lost)}; ranks that write need a shared file system")
    for name in files:
        with open(folder / name, "rb") as file:
            os.fsync(file.fileno())
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    # Another model's config must never describe these weights: better that the folder looks unfinished.
    others = [name for name in _CONFIGS if name in files and _disagree(folder / name, target / name)]
    with contextlib.ExitStack() as undo:
        for name in others:
            os.replace(target / name, target / f"{name}.replaced")
            undo.callback(os.replace, target / f"{name}.replaced", target / name)
        stale = _switch_weights(folder, target, shards, undo) if shards or SINGLE in files else set()
        undo.pop_all()
    for name in sorted(set(files) - shards - {INDEX, SINGLE}, key=lambda name: name in _CONFIGS):
        os.replace(folder / name, target / name)
    for name in (stale - set(files)) | {f"{name}.replaced" for name in others}:
        (target / name).unlink(missing_ok=True)


def _disagree(new: Path, old: Path) -> bool:
    try:
        ours, theirs = read_json(new), read_json(old)
    except UsageError:
        return False
    shared = (ours.keys() & theirs.keys()) - {"transformers_version", "_name_or_path"}
    return any(ours[key] != theirs[key] for key in shared)


def _switch_weights(folder: Path, target: Path, shards: set[str], undo: contextlib.ExitStack) -> set[str]:
    """Returns the files that may be left of earlier models."""
    old = {path.name for pattern in _OF_ONE_SAVE for path in target.glob(pattern)}
    with contextlib.suppress(UsageError):
        old |= {file for file in weight_files(target).values() if Path(file).name == file and (target / INDEX).exists()}
    if not shards:
        os.replace(folder / SINGLE, target / SINGLE)
        undo.pop_all()
        (target / INDEX).unlink(missing_ok=True)
        return old
    index: dict[str, Any] = read_json(folder / INDEX)
    prefix = f"{_INTERIM}{uuid.uuid4().hex[:8]}-"
    interim = {shard: prefix + Path(shard).name for shard in shards if (target / shard).exists()}
    for shard in sorted(shards):
        os.replace(folder / shard, target / interim.get(shard, shard))
        undo.callback((target / interim.get(shard, shard)).unlink)
    weight_map = {name: interim.get(shard, shard) for name, shard in index["weight_map"].items()}
    write_json(folder / prefix, {**index, "weight_map": weight_map})
    os.replace(folder / prefix, target / INDEX)
    undo.pop_all()
    (target / SINGLE).unlink(missing_ok=True)  # transformers prefers it to an index
    for shard, name in interim.items():
        (target / shard).unlink(missing_ok=True)
        try:
            os.link(target / name, target / shard)
        except OSError:  # a file system without hard links
            shutil.copyfile(target / name, target / shard)
    os.replace(folder / INDEX, target / INDEX)
    return old | set(interim.values())
