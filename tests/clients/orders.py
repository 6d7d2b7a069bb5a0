"""Let a framework apply its own patches before or after ours."""

import pytest

import mcompat
from mcompat.patches.manifest import PATCHES

each_order = pytest.mark.parametrize("first", ["ours", "theirs"])


def in_state(state):
    return {status.id for status in mcompat.status() if status.state == state}


def patch_in_order(first, their_patches, shared):
    """`shared` holds parts of the targets that both sides patch. Returns the ids of ours that they replaced."""
    ours = {p.id for p in PATCHES if any(part in action.target for action in p.actions for part in shared)}
    if first == "theirs":
        mcompat.apply(skip=ours)
    their_patches()
    if first == "theirs":
        mcompat.apply()
    return in_state("replaced")
