"""From 0.17, pickled FP8 state names `megatron.core.safe_globals.safe_load_from_bytes`, which earlier releases lack.

The patch supplies that one function. It reads a tensor's bytes with `weights_only`, where the function that those
releases' own pickles name reads anything. No allow-list changes. It can go with 0.16.
"""

from __future__ import annotations

import io
from typing import Any

from mcompat.engine import Patch, add, provide_module

_MODULE = "megatron.core.safe_globals"


def safe_load_from_bytes(b: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(b), weights_only=True)


PATCH = Patch(
    id="checkpoint-fp8-state",
    symptom="AttributeError: Can't get attribute 'safe_load_from_bytes'",
    when={"megatron-core": ">=0.11,<0.17"},
    actions=[
        provide_module(
            _MODULE, {"safe_load_from_bytes": f"{__name__}:safe_load_from_bytes"}, when={"megatron-core": "<0.14"}
        ),
        add(f"{_MODULE}:safe_load_from_bytes", lambda: safe_load_from_bytes, when={"megatron-core": ">=0.14"}),
    ],
)
