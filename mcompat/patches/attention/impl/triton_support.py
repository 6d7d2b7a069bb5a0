"""Where Triton's kernels can run."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import Any

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # the kernels compute in fp32


@functools.cache
def has_triton(device: Any) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    if os.environ.get("TRITON_INTERPRET") == "1":  # Triton's own switch for running kernels on CPU
        return True
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
