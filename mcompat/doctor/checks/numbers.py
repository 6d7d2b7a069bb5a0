"""The known differences in numbers: all of this release's, or those that touch the job given."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from mcompat.doctor.environment import Environment
from mcompat.doctor.records import Finding
from mcompat.versions.differences import DIFFERENCES, Difference, touching
from mcompat.versions.job import Job
from mcompat.versions.table import CORE


def _evidence(row: Difference) -> list[str]:
    return [f"true of {CORE} {row.when or 'in every tested release'}"]


def differences_in_numbers(environment: Environment) -> Iterator[Finding]:
    is_in_range = functools.partial(environment.has, CORE)
    if environment.job is None:
        for row in DIFFERENCES:
            if row.when and row.standing != "defined" and is_in_range(row.when) and not environment.active([row.cure]):
                yield Finding("numbers-differ", "note", row.id, row.summary, _evidence(row), row.remedy)
        return
    job = Job({"packed": True, **environment.job.options})
    for row in touching(job, is_in_range):
        if environment.active([row.cure]):
            summary = f"The patch {row.patch} removes this: {row.about(job)}"
            yield Finding("fault-removed", "note", row.id, summary, _evidence(row), f"Keep {row.patch} on.")
        elif row.standing == "defined":
            yield Finding("depends-on-layout", "note", row.id, row.summary, _evidence(row), row.remedy)
        else:
            yield Finding("numbers-differ", "warning", row.id, row.about(job), _evidence(row), row.remedy)
    if unread := ", ".join(environment.job.unread):
        summary = f"No known difference depends on {unread}."
        yield Finding("job-options-unread", "note", "--job", summary, remedy="Check the spelling.")
