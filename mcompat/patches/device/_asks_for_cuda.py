"""On the CPU device `torch.cuda.is_available()` stays False, for torch's own sake. A few modules need a yes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from mcompat.engine import Action, all_of, replace
from mcompat.engine.overlay import Overlay, is_real_module
from mcompat.engine.probes import Condition

on_cpu_device = Condition(lambda _: "torch" in sys.modules and "mcompat" in sys.modules["torch"].cuda.Stream.__module__)


def _with_cuda(torch: Any) -> Overlay:
    return Overlay(torch, cuda=Overlay(torch.cuda, is_available=lambda: True))


def answer_yes(module: str, when: Mapping[str, str] | None = None) -> Action:
    return replace(f"{module}:torch", _with_cuda, needed=all_of(on_cpu_device, is_real_module), when=when)
