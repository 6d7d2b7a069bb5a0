"""Send a Megatron model's weights to a rollout engine, and check that the two agree. docs/rollout.md is the manual."""

from mcompat.errors import RolloutError
from mcompat.rollout._agreement import check_agreement
from mcompat.rollout._sync import sync_weights

__all__ = ["RolloutError", "check_agreement", "sync_weights"]
