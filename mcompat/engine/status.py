"""What `mcompat.status()` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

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
