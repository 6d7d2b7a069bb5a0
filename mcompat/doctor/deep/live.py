"""Findings about patches that failed, came late or were replaced, which only a live process knows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mcompat.doctor import commands
from mcompat.doctor.records import Finding
from mcompat.engine.status import PatchStatus


def patch_findings(statuses: Sequence[PatchStatus], importing: str) -> Iterator[Finding]:
    for status in statuses:
        if status.state == "failed":
            yield Finding(
                "patch-failed",
                "error",
                status.id,
                f"The patch {status.id} failed, so the fault that it fixes is still there.",
                [status.reason, f"seen after importing {importing}"],
                "The code is not what the patch expects. Install a published release, or turn the patch off if you "
                f"do not need it: `mcompat patches {status.id}` says what it fixes.",
                f"export MCOMPAT_DISABLE={status.id}${{MCOMPAT_DISABLE:+,$MCOMPAT_DISABLE}}",
            )
        elif status.state == "replaced":
            yield Finding(
                "patch-replaced",
                "warning",
                status.id,
                f"Importing {importing} replaces the patch {status.id}.",
                [status.reason],
                "If you need what the patch fixes, call `mcompat.apply()` after that import.",
                commands.mcompat("patches", status.id),
            )
    if late := [status for status in statuses if status.late and status.state == "applied"]:
        yield Finding(
            "patch-late",
            "warning",
            importing,
            f"Importing {importing} loads Megatron before mcompat. A function that was stored by then stays unpatched.",
            [f"applied late: {', '.join(status.id for status in late)}"],
            "Move `import mcompat.auto` above every import that loads Megatron, or switch every process on.",
            "export MCOMPAT_AUTO=1",
        )
