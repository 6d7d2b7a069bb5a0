"""Make a folder appear whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from mcompat.errors import UsageError


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A process that was killed leaves its folder behind, and no longer holds the lock on it."""
    for folder in parent.glob(glob.escape(prefix) + "*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def require_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise UsageError(f"{destination} already exists; nothing is ever overwritten")


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `destination`, which takes its name once everything in it is on disk."""
    prefix = f".{destination.name}.mcompat-partial-"
    destination.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(destination.parent, prefix)
    folder = destination.with_name(prefix + uuid.uuid4().hex[:8])
    try:
        folder.mkdir()
        with _opened(folder) as descriptor:
            with contextlib.suppress(OSError):  # a file system without locks only keeps abandoned folders
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder
            for path in (*folder.rglob("*"), folder):
                if not path.is_symlink():
                    _flush(path)
            require_absent(destination)
            folder.rename(destination)
        _flush(destination.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
