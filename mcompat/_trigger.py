"""Start the engine at the first import that needs it. Imports nothing that a bare interpreter lacks."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGES = ("megatron", "mbridge", "llamafactory", "mcore_bridge", "slime")  # each can need a patch before Megatron
_waiting: "_Trigger | None" = None


def _start(device_only: bool) -> "Any":
    """The one call up to the engine, made by name so that this module stays the cheap one."""
    api = __import__("mcompat._api", fromlist=["start"])
    api.start(device_only)
    return api.ENGINE


class _Trigger:
    def __init__(self, device_only: bool) -> None:
        self.device_only = device_only
        self.packages = (*_PACKAGES, "torch") if os.environ.get("MCOMPAT_DEVICE") else _PACKAGES

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if self is not _waiting or name.partition(".")[0] not in self.packages:
            return None
        engine = _start(self.device_only)
        # This import has already walked past the head of sys.meta_path, where the engine's finder now sits.
        return engine.finder.find_spec(name, path, target)


def _on_new_folder(path: str) -> "Any":
    """A path hook, which puts the trigger back if another tool has restored sys.meta_path or gone ahead of it."""
    first: object = sys.meta_path[0]
    if _waiting is not None and first is not _waiting:
        if set(path.split(os.sep)).intersection(_waiting.packages):
            return _start(_waiting.device_only).finder.in_folder(path)
        wait_for_import(_waiting.device_only)
    raise ImportError("not for mcompat")


def disarm() -> None:
    global _waiting
    _waiting = None
    # New lists, because an import in progress may be iterating over the old ones.
    sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Trigger)]
    sys.path_hooks = [hook for hook in sys.path_hooks if hook is not _on_new_folder]


def armed() -> bool:
    """Whether the default patches are waiting for an import."""
    return _waiting is not None and not _waiting.device_only


def wait_for_import(device_only: bool = False) -> None:
    global _waiting
    trigger: Any = _Trigger(device_only and not armed())
    disarm()
    _waiting = trigger
    sys.meta_path.insert(0, trigger)
    sys.path_hooks.insert(0, _on_new_folder)


def arm() -> None:
    """Start now if there is something to patch or a setting to check; otherwise wait."""
    wait_for_import()
    ours = (name for name in os.environ if name.upper().startswith("MCOMPAT_"))
    has_settings = any(not name.startswith(("MCOMPAT_MATRIX_", "MCOMPAT_TEST_")) for name in ours)
    if has_settings or any(name in sys.modules for name in _PACKAGES):
        _start(device_only=False)
