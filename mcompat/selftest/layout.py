"""How the selftest's ranks divide the work."""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp * self.cp
