"""What `mcompat checkpoint inspect` reports."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mcompat.distcp import allow_list, archive, optimizers, releases
from mcompat.distcp.integrity import Checks
from mcompat.distcp.optimizers import FLATTENED, FORMATS, MIXED_PRECISION, PLAIN, Node, Place
from mcompat.distcp.plan import Plan
from mcompat.distcp.stored import COMMON_KEY, Checkpoint
from mcompat.distcp.tensors import StoredTensor
from mcompat.distcp.translation import translate
from mcompat.errors import UnsupportedError
from mcompat.versions import installed, matches

_ALWAYS_READ = 10**9  # bytes; the checksums of a larger checkpoint are compared only on request


@dataclass
class Tensors:
    count: int
    elements: int
    dtypes: dict[str, int]  # the number of tensors of each type


@dataclass
class Optimizer:
    place: str
    format: str  # "plain", or one of the distributed optimizer's
    chained: int
    step: int | None


@dataclass
class Verdict:
    loads: bool | None  # None if no known megatron-core is installed
    reasons: list[str]


@dataclass
class Summary:
    path: str
    written_by: list[str]
    evidence: list[str]
    bytes: int
    files: int
    weights: Tensors
    optimizer_state: Tensors
    optimizers: list[Optimizer]
    objects: int
    common_keys: list[str]
    installed: str | None
    with_mcompat: Verdict
    without_mcompat: Verdict
    checked: list[str]
    not_checked: list[str]


def _tally(tensors: list[StoredTensor]) -> Tensors:
    types = Counter(tensor.dtype for tensor in tensors)
    return Tensors(len(tensors), sum(math.prod(tensor.shape) for tensor in tensors), dict(sorted(types.items())))


def _optimizer(checkpoint: Checkpoint, place: Place, chain: list[Node]) -> Optimizer:
    kind, holder, state = str(optimizers.kind_of(chain[0])), checkpoint.common_archive, optimizers.inner_state(chain[0])
    separate = [key for key in checkpoint.objects if re.search(r"\.dp_group_idx_\d+\.optimizer/", key)]
    if not state and separate:
        holder = archive.read(checkpoint.objects[min(separate)])
        state = optimizers.at(holder.value, (0,)) or {}
    counts = [optimizers.at(state, ("state", "common_step")), *(g.get("step") for g in state.get("param_groups", ()))]
    steps = [step for step in map(holder.number, counts) if isinstance(step, (int, float))]
    kind = PLAIN if kind == MIXED_PRECISION else kind
    return Optimizer(optimizers.describe(place), kind, len(chain), int(steps[0]) if steps else None)


def _verdicts(checkpoint: Checkpoint, formats: set[str], allowed: Collection[str]) -> tuple[Verdict, Verdict]:
    found = installed()
    series = releases.series_of(found.version) if found else None
    plan = Plan(checkpoint, series or releases.KNOWN[-1], allowed)
    if found is None or series not in releases.KNOWN:
        unknown = Verdict(None, ["megatron-core is not installed" if found is None else "this release is untested"])
        return unknown, unknown
    obstacles = [f"the optimizer state is in the unknown format {kind!r}" for kind in formats - {*FORMATS, PLAIN}]
    obstacles += [
        f"this release has no {name}"
        for name in sorted(checkpoint.common_archive.names)
        if allow_list.INTRODUCED.get(name, plan.target) > plan.target
    ]
    if optimizers.at(checkpoint.common, ("content_metadata", "singleton_local_shards")) and plan.target < (0, 14):
        obstacles.append("singleton_local_shards needs 0.14 or later")
    try:
        needs = [f"it needs converting: {change}" for change in translate(plan).changes]
    except UnsupportedError as error:
        needs = [str(error)]
    if formats & set(FORMATS) and not (installed("transformer-engine") or installed("apex")):
        needs.append("the distributed optimizer cannot resume with torch's Adam")
    if FLATTENED in formats and plan.target < (0, 16) and matches(">=2", "numpy"):
        needs.append("flattened optimizer state needs numpy 1")
    return Verdict(not obstacles, obstacles), Verdict(not obstacles and not needs, obstacles or needs or plan.notes)


def _checked(checkpoint: Checkpoint, checksums: bool) -> Checks:
    records = {extent: key for key, extent in checkpoint.extents()}
    records[checkpoint.common_archive.source] = "the common state"
    checks = Checks(checkpoint, checksums or sum(extent.length for extent in records) <= _ALWAYS_READ)
    for extent in sorted(records):
        checks.record(records[extent], extent)
    return checks


def summarize(folder: Path, allowed: Collection[str] = (), checksums: bool = False) -> Summary:
    checkpoint = Checkpoint(folder)
    checkpoint.check()
    checks = _checked(checkpoint, checksums)
    written_by, evidence = releases.possible_writers(checkpoint)
    found = [_optimizer(checkpoint, place, chain) for place, chain in optimizers.find(checkpoint.common)]
    common_keys = sorted(map(str, checkpoint.common))
    # Last, because planning a conversion edits the common state.
    with_mcompat, without_mcompat = _verdicts(checkpoint, {optimizer.format for optimizer in found}, allowed)
    state = {key for key in checkpoint.tensors if optimizers.OPTIMIZER_KEY.fullmatch(key)}
    extents = [extent for _, extent in checkpoint.extents()]
    core = installed()
    return Summary(
        path=str(folder),
        written_by=written_by,
        evidence=evidence,
        bytes=sum(extent.length for extent in extents),
        files=len({extent.path for extent in extents}),
        weights=_tally([tensor for key, tensor in checkpoint.tensors.items() if key not in state]),
        optimizer_state=_tally([checkpoint.tensors[key] for key in state]),
        optimizers=found,
        objects=len(checkpoint.objects.keys() - {COMMON_KEY}),
        common_keys=common_keys,
        installed=core.version if core else None,
        with_mcompat=with_mcompat,
        without_mcompat=without_mcompat,
        checked=checks.done,
        not_checked=[*checks.not_done, "whether it fits your model"],
    )
