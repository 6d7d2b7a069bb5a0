"""What a checkpoint's files let one check: each record is a zip with checksums, and some saves add a manifest."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from mcompat.distcp import archive
from mcompat.distcp.archive import Extent
from mcompat.distcp.stored import INDEX, Checkpoint
from mcompat.errors import UnsupportedError, UsageError

MANIFEST = "integrity.json"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for piece in Extent.whole(path).pieces():
        digest.update(piece)
    return digest.hexdigest()


def check_manifest(folder: Path) -> bool:
    """Returns whether there is one."""
    path = folder / MANIFEST
    if not path.exists():
        return False
    try:
        manifest = json.loads(path.read_bytes())
        algorithm, files = manifest.get("algorithm", "sha256"), dict(manifest["files"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error
    if algorithm != "sha256":
        raise UnsupportedError(f"{path} uses the unknown algorithm {algorithm!r}")
    for name, digest in files.items():
        if not (folder / name).is_file() or sha256(folder / name) != digest:
            raise UsageError(f"{folder / name} does not match its checksum in {MANIFEST}")
    return True


class Checks:
    """Raises at the first damage, and can say what it has looked at."""

    def __init__(self, checkpoint: Checkpoint, with_data: bool) -> None:
        self._with_data, self._records, self._without_checksums = with_data, 0, 0
        self.has_manifest = (checkpoint.folder / MANIFEST).exists()
        if with_data:
            check_manifest(checkpoint.folder)

    def record(self, name: str, source: Extent) -> None:
        self._records += 1
        self._without_checksums += not archive.verify(source, name, self._with_data)

    @property
    def done(self) -> list[str]:
        what = "layout and checksums" if self._with_data and self._without_checksums < self._records else "layout"
        manifest = [f"the files against {MANIFEST}"] if self.has_manifest and self._with_data else []
        return [f"the files' lengths, and the {what} of {self._records:,} records", *manifest]

    @property
    def not_done(self) -> list[str]:
        if not self._with_data:
            return ["the tensors' bytes; --checksums reads them all"]
        unsummed = [f"the bytes of {self._without_checksums:,} records that were saved without checksums"]
        return [] if self.has_manifest else [f"{INDEX}, which has no checksum", *unsummed[: self._without_checksums]]
