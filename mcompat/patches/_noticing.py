"""Give a correction's warning when only the GPU knows whether a number changed, without waiting for it."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

from mcompat.engine import corrected

_copies: dict[str, deque[tuple[Any, Any]]] = defaultdict(deque)


def corrected_if(changed: Any, patch_id: str, fault: str) -> None:
    """`changed` is a truth value or a tensor of one. A GPU's is read at a later call, once its copy has arrived."""
    import torch

    if not getattr(changed, "is_cuda", False):
        if changed:
            corrected(patch_id, fault)
    elif not torch.cuda.is_current_stream_capturing():
        waiting = _copies[patch_id]
        waiting.append((changed.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()))
        while waiting and waiting[0][1].query():
            corrected_if(waiting.popleft()[0], patch_id, fault)
