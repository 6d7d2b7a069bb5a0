"""Write a copy of a checkpoint that another release loads without mcompat."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path

from mcompat.distcp import staging
from mcompat.distcp.plan import Plan
from mcompat.distcp.releases import known_series
from mcompat.distcp.runs import checkpoints_in
from mcompat.distcp.stored import Checkpoint
from mcompat.distcp.translation import translate
from mcompat.distcp.writer import Writer
from mcompat.errors import MCompatError, UsageError

Progress = Callable[[int], AbstractContextManager[Callable[[int], object]]]


def convert(
    source: Path,
    destination: Path,
    version: str,
    progress: Progress,
    allowed: Collection[str] = (),
    grad_dtype: str | None = None,
) -> Plan:
    """`progress` is given the number of bytes to copy, and yields a function that counts them."""
    target = known_series(version)
    destination = Path(os.path.abspath(destination))
    try:
        staging.require_absent(destination)
        source, *others = checkpoints_in(source)
        if others:
            raise UsageError(f"there are several checkpoints; name one of {', '.join(map(str, (source, *others)))}")
        if source.resolve() in destination.resolve().parents:
            raise UsageError(f"{destination} is inside {source}, and the source is never written to")
        plan = translate(Plan(Checkpoint(source), target, allowed), grad_dtype)
        writer = Writer(plan)
        with progress(writer.size) as advance, staging.staged(destination) as folder:
            writer.write(folder, advance)
    except OSError as error:
        raise MCompatError(f"{destination} was not written: {error}") from error
    return plan
