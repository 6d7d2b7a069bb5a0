"""Find the latest distributed checkpoints in the folder of a run.

Megatron-LM, megatron-bridge    iter_0000100/
verl                            global_step_100/actor/dist_ckpt/, or actor/optimizer/dist_ckpt/ and its like
ms-swift                        v0-DATE/checkpoint-100/iter_0000100/
ROLL                            actor_train-0/checkpoint-100/iter_0000001/dist_optimizer/
"""

from __future__ import annotations

import re
from pathlib import Path

from mcompat.distcp.stored import CONFIG, INDEX
from mcompat.errors import UsageError

TRACKER = "latest_checkpointed_iteration.txt"
_STEP = re.compile(r"(?:iter_|global_step_|checkpoint-|step_)([0-9]+)")
_ATTEMPT = re.compile(r"v([0-9]+)-[0-9]{8}-[0-9]{6}")
_DEEPEST, _MOST_FOLDERS = 10, 20_000


def _is_checkpoint(folder: Path) -> bool:
    """Any trace of one will do: what it lacks is named when it is opened. Other programs write metadata.json too."""
    has_config = (folder / CONFIG).is_file() and b"sharded_backend" in (folder / CONFIG).read_bytes()
    return has_config or (folder / INDEX).is_file() or any(folder.glob("*.distcp"))


def _numbered(pattern: re.Pattern[str], folders: list[Path]) -> list[tuple[int, Path]]:
    """The highest first."""
    return sorted(((int(match[1]), path) for path in folders if (match := pattern.fullmatch(path.name))), reverse=True)


def _tracked(tracker: Path, folders: list[Path]) -> Path:
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise UsageError(f"{tracker} should hold a step's number or 'release' in UTF-8, and holds {text[:40]!r}")
    named = [path for path in folders if path.name == text == "release"]
    named += [path for step, path in _numbered(_STEP, folders) if text != "release" and step == int(text)]
    if not named:
        raise UsageError(f"{tracker} names the step {text}, and {tracker.parent} has no folder for it")
    return named[0]


class _Search:
    def __init__(self, root: Path) -> None:
        self._root, self._visited = root, set[Path]()
        self.last_step: Path | None = None

    def below(self, folder: Path, depth: int = 0) -> list[Path]:
        if depth > _DEEPEST or folder.resolve() in self._visited:
            return []
        self._visited.add(folder.resolve())
        if len(self._visited) > _MOST_FOLDERS:
            raise UsageError(f"{self._root} holds more than {_MOST_FOLDERS} folders; name the folder of one run")
        if _is_checkpoint(folder):
            return [folder]
        inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        steps = [path for _, path in _numbered(_STEP, inner)]
        if (folder / TRACKER).is_file() or steps:
            self.last_step = _tracked(folder / TRACKER, inner) if (folder / TRACKER).is_file() else steps[0]
            return self.below(self.last_step, depth + 1)
        for _, attempt in _numbered(_ATTEMPT, inner):  # each restart of ms-swift begins one
            if found := self.below(attempt, depth + 1):
                return found
        return [found for path in inner for found in self.below(path, depth + 1)]


def checkpoints_in(folder: Path) -> list[Path]:
    """`folder` itself if it is one. A step may hold several, such as an actor's and a critic's."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    search = _Search(folder)
    if found := search.below(folder):
        return found
    place = folder if search.last_step is None else f"{search.last_step}, the latest step,"
    raise UsageError(f"{place} holds no distributed checkpoint: no folder in it has a {INDEX} or a .distcp file")
