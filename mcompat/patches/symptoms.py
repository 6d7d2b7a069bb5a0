"""Find the patches for an error message."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from mcompat.engine.patch import SUPPLYING_VERBS, Patch

_EXCEPTION = re.compile(r"^[\w.]+(Error|Exception): ")
_ASIDE = re.compile(r" ?\.\.\. ?|, (?:in|when|while|or) .*")  # the parts of a symptom that no message holds


def supplied(patch: Patch) -> list[str]:
    """The modules, names and keywords that a patch supplies or lets through, in the notation of `covers`."""
    added = [action.target for action in patch.actions if action.verb in SUPPLYING_VERBS]
    sources = [name for action in patch.actions for name in action.sources]
    declared = [entry for entry in (*patch.covers, *patch.refuses) if ": " not in entry]  # not the forms by position
    return list(dict.fromkeys([*added, *sources, *declared]))


def split(entry: str) -> tuple[str, str]:
    """What an error would call the owner, and the name that it would quote."""
    path, _, keyword = entry.removesuffix(")").partition("(")
    if keyword:
        return path.partition(":")[2].removesuffix(".__init__") or path[1:], keyword.removeprefix("-> ")
    module, _, name = path.partition(":")
    owner, _, attribute = name.rpartition(".")
    return (owner or module, attribute) if name else ("", module)


def _without_numbers(text: str) -> str:
    return re.sub(r" \(\d+\)", "", " ".join(text.split()))


def _likenesses(patch: Patch, text: str) -> Iterator[int]:
    if all(_without_numbers(part) in text for part in _ASIDE.split(_EXCEPTION.sub("", patch.symptom))):
        yield 2
    # Only what the message says is missing: a traceback quotes much else.
    missing = re.findall(r"(?:argument|import name|attribute|module named) '([\w.]+)'", text)
    for owner, name in map(split, supplied(patch)):
        if name in missing:
            # A subclass or a re-export has another name, and ".forward" stands for any class's.
            yield 2 if owner in text and not owner.startswith(".") else 1


def for_error(text: str, patches: Sequence[Patch]) -> list[Patch]:
    """The patches that fit best. `text` is a message or a whole traceback."""
    text = _without_numbers(text)
    scores = [max(_likenesses(patch, text), default=0) for patch in patches]
    return [patch for patch, score in zip(patches, scores, strict=True) if score and score == max(scores)]
