"""Which releases could have written a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mcompat.distcp import allow_list, optimizers
from mcompat.distcp.optimizers import BUCKETS, FLATTENED, FLATTENED_BUCKETS, UNFLATTENED
from mcompat.distcp.stored import Checkpoint
from mcompat.errors import UsageError
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE_RELEASES

Series = tuple[int, ...]

_FORMAT_RANGES = {FLATTENED: (11, 15), FLATTENED_BUCKETS: (11, 14), UNFLATTENED: (15, 99), BUCKETS: (15, 99)}


def series_of(version: str | None) -> Series | None:
    parsed = parse(version)
    return parsed.release[:2] if parsed else None


def name_of(series: Series) -> str:
    return ".".join(map(str, series))


KNOWN = tuple(filter(None, map(series_of, CORE_RELEASES)))


def known_series(version: str) -> Series:
    series = series_of(version)
    if series is None or series not in KNOWN:
        raise UsageError(
            f"{version!r} is not a known release; name one from {name_of(KNOWN[0])} to {name_of(KNOWN[-1])}"
        )
    return series


class _Clue(NamedTuple):
    text: str
    first: int = 0  # minor versions
    last: int = 99


def _clues(checkpoint: Checkpoint) -> Iterator[_Clue]:
    if checkpoint.embeds_common:
        yield _Clue("the common state is embedded", first=19)
    else:
        yield _Clue("the common state is in common.pt", last=18)
    if checkpoint.index.name.endswith(".MCoreMetadata"):
        yield _Clue("the index is an MCoreMetadata", 15, 15)
    elif checkpoint.has_shape_records:
        yield _Clue("the index is a Metadata with mcore_data", last=14)
    elif "all_local_plans" in checkpoint.index.state:  # torch 2.9 drops both attributes
        yield _Clue("the index has no mcore_data", first=16)
    for name in sorted(checkpoint.common_archive.names & allow_list.INTRODUCED.keys()):
        if allow_list.INTRODUCED[name] > KNOWN[0]:
            yield _Clue(f"it holds a {name}", first=allow_list.INTRODUCED[name][1])
    for _, chain in optimizers.find(checkpoint.common):
        if (kind := optimizers.kind_of(chain[0])) in _FORMAT_RANGES:
            yield _Clue(f"the optimizer state is {kind}", *_FORMAT_RANGES[kind])
        for group in optimizers.inner_state(chain[0]).get("param_groups", ())[:1]:
            if "is_dsa_indexer" in group:
                yield _Clue("the parameter groups have is_dsa_indexer", first=21)
            elif "default_config" in group:
                yield _Clue("the parameter groups have default_config and no is_dsa_indexer", 16, 20)
            else:
                yield _Clue("the parameter groups have no default_config", last=15)
    if spelling := next(filter(None, map(optimizers.BUFFER_TYPE.search, checkpoint.keys)), None):
        yield _Clue(f"the buckets' type is spelled {spelling[0]}", *((0, 19) if spelling["old"] else (20, 99)))


def possible_writers(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The series, and the evidence."""
    clues = list(dict.fromkeys(_clues(checkpoint)))
    fitting = [series for series in KNOWN if all(clue.first <= series[1] <= clue.last for clue in clues)]
    return [name_of(series) for series in fitting], [clue.text for clue in clues]
