"""Import this module, before or after Megatron, to turn the default patches on."""

from mcompat import _trigger

_trigger.arm()
