"""Tell whether an attention mask says anything that the fused kernels would not do anyway."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.patches.attention.impl.layout import Layout
from mcompat.patches.attention.impl.memo import Memo

# Keyed by storage, because recomputation hands each layer a new view of the mask.
_causal: Memo[bool] = Memo()
_redundant: Memo[bool] = Memo()


def is_plain_causal(mask: Any, layout: Layout, layer: int) -> bool:
    """Whether `mask` hides exactly the later keys: as a square, or as this rank's rows of one."""

    def check() -> bool:
        queries, keys = mask.shape[-2:]
        columns = torch.arange(keys, device=mask.device)
        if queries == keys and keys in (layout.tokens, layout.total):
            rows = columns
        elif (queries, keys) == (layout.tokens, layout.total):
            rows = layout.rows
        else:
            return False
        return bool((mask == (columns > rows[:, None])).all())

    return bool(_causal.get(mask.untyped_storage(), [mask], layout, layer, check))


def is_redundant(mask: Any, layout: Layout, causal: bool, layer: int) -> bool:
    """Whether `mask` hides only keys that a packed batch's boundaries hide already."""

    def check() -> bool:
        if mask.dtype != torch.bool:
            return False
        if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
            return not mask.any()
        blocks = [mask]
        if mask.shape[-1] == layout.total:
            spans = [slice(slot.start, slot.start + slot.length) for slot in layout.slots]
            blocks = [mask[..., span, span] for span in spans]
        return not torch.stack([(block.tril() if causal else block).any() for block in blocks]).any()

    return bool(_redundant.get(mask.untyped_storage(), [mask], (layout, causal), layer, check))
