"""`Timers` and `DummyTimer` once lived in `megatron.timers`, which is now `megatron.core.timers`.

The patch makes the old name the same module. It can go when no caller imports the old name.
"""

from mcompat.engine import Patch, alias_module

PATCH = Patch(
    id="megatron-timers-module",
    symptom="ModuleNotFoundError: No module named 'megatron.timers'",
    when={"megatron-core": ">=0.11"},
    actions=[alias_module("megatron.timers", "megatron.core.timers", after="mcompat")],
)
