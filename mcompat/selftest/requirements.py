"""Why a stage cannot run here. The report lists it as left out, never as passed."""

from __future__ import annotations

import torch

from mcompat.selftest import layers
from mcompat.versions import matches


def left_out() -> dict[str, str]:
    reasons = {}
    if matches("<0.12"):
        reasons["multimodal-rotary"] = "megatron-core has it from 0.12"
    if not layers.are_transformer_engines():
        reasons |= dict.fromkeys(("fp8", "precision-aware"), "it needs TransformerEngine's layers on a GPU")
    elif torch.cuda.get_device_capability() < (8, 9):
        reasons["fp8"] = "it needs a GPU of compute capability 8.9 or more"
    return reasons
