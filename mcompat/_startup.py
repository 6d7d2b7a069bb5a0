"""Imported by mcompat-auto.pth at interpreter start when MCOMPAT_AUTO is set."""

import os

from mcompat import _trigger
from mcompat._settings import OFF

_value = os.environ.get("MCOMPAT_AUTO", "").strip().lower()
# Python prints and then ignores an error raised here, so bad settings are left to fail the Megatron import.
if _value not in OFF:
    _trigger.wait_for_import(device_only=_value == _trigger.DEVICE_ONLY)
