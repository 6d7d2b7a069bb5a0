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
    """Whether, within each packed sequence, `mask` hides and shows the same keys as the layer's mask type."""

    def check() -> bool:
        if mask.dtype != torch.bool:
            return False
        if mask.dim() < 2 or mask.shape[-2] == 1:  # a padding mask, which says nothing about order
            return not mask.any()
        if mask.shape[-1] != mask.shape[-2]:
            return not causal and not mask.any()
        blocks = [mask]
        if mask.shape[-1] == layout.total:
            spans = [slice(slot.start, slot.start + slot.length) for slot in layout.slots]
            blocks = [mask[..., span, span] for span in spans]
        if causal:
            blocks = [block != torch.ones_like(block).triu(1) for block in blocks]
        return not torch.stack([block.any() for block in blocks]).any()

    return bool(_redundant.get(mask.untyped_storage(), [mask], (layout, causal), layer, check))
