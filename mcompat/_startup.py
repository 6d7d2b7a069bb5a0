"""Imported by mcompat-auto.pth at interpreter start when MCOMPAT_AUTO is set."""

from mcompat import _settings, _trigger
from mcompat.errors import UsageError

try:
    _wanted = _settings.read("MCOMPAT_AUTO")
except UsageError:
    # Python prints and then ignores an error raised here, so a bad value is left to fail the Megatron import.
    _wanted = True
if _wanted:
    _trigger.wait_for_import(device_only=_wanted == _settings.DEVICE_ONLY)
