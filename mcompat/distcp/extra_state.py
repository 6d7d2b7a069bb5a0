"""What a checkpoint's `_extra_state` objects hold. TransformerEngine's are pickles, and are never unpickled here."""

from __future__ import annotations

from mcompat.distcp import archive
from mcompat.distcp.archive import Extent
from mcompat.distcp.stored import Checkpoint

SUFFIX = "._extra_state"
FP8_SETTINGS = b"extra_fp8_variables"
FP8_SCALES = b"scale_fwd"
CUT = "mcompat_cut_in"


def cut_in(pieces: int) -> str:
    """The key that marks each piece of grouped experts' scales. It can be found without unpickling."""
    return f"{CUT}_{pieces}_pieces"


def stored(checkpoint: Checkpoint) -> dict[str, str]:
    """For each extra state, the key of one of its shards, which are its layers and experts."""
    stems = ((key.partition("/")[0], key) for key in checkpoint.keys)
    return {stem: key for stem, key in stems if stem.endswith(SUFFIX)}


def is_empty(source: Extent) -> bool:
    saved = archive.read(source)
    if saved.value == [None]:
        return True
    storages = [member.length for name, member in saved.members.items() if name.startswith("data/")]
    return storages == [0]
