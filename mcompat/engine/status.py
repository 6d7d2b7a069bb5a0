"""What `mcompat.status()` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mcompat.engine.patch import Kind, Patch

State = Literal["applied", "pending", "not-needed", "skipped", "disabled", "failed", "replaced"]


@dataclass(frozen=True)
class PatchStatus:
    """One patch's state, and the reason for it.

    `late` means that a target was imported first, so a reference held inside an object may still be unpatched.
    """

    id: str
    state: State
    reason: str
    late: bool = False
    kind: Kind = "compatibility"


def status_of(patch: Patch, state: State, reason: str, late: bool = False) -> PatchStatus:
    return PatchStatus(patch.id, state, reason, late, patch.kind)
