"""Rope on a packed batch: one gather gives each token its row of the table."""

from __future__ import annotations

from typing import Any

from mcompat.errors import UsageError
from mcompat.patches.attention.impl.layout import Layout


def rows_for_tokens(table: Any, layout: Layout, config: Any) -> Any:
    """A table as long as the batch holds a row for each token; any other, a row for each position.

    A plain table that happens to be as long as the batch is safe: rope depends only on distances within a sequence.
    """
    length = table.shape[0]
    if length == layout.total:
        return table if layout.ranks == 1 else table.index_select(0, layout.rows)
    if getattr(config, "mrope_section", None) is not None:
        raise UsageError(
            f"multimodal rope needs position_ids for all {layout.total} tokens of a packed batch, on every"
            f" context-parallel rank, but its table has {length} rows"
        )
    if length < layout.longest:
        raise UsageError(f"the rotary table has {length} rows, but a packed sequence has {layout.longest} tokens")
    return table.index_select(0, layout.positions)
