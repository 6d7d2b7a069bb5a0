"""Start the engine at the first import that needs it. Imports nothing that a bare interpreter lacks."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGES = ("megatron", "mbridge")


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
        if name.partition(".")[0] not in self.packages:
            return None
        engine = _start(self.device_only)
        # This import has already walked past the head of sys.meta_path, where the engine's finder now sits.
        return engine.finder.find_spec(name, path, target)


def disarm() -> None:
    # A new list, because an import in progress may be iterating over the old one.
    sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Trigger)]


def armed() -> bool:
    """Whether the default patches are waiting for an import."""
    return any(isinstance(finder, _Trigger) and not finder.device_only for finder in sys.meta_path)


def wait_for_import(device_only: bool = False) -> None:
    if not armed():
        disarm()
        sys.meta_path.insert(0, _Trigger(device_only))  # type: ignore[arg-type]


def arm() -> None:
    """Start now if there is something to patch or a setting to check; otherwise wait."""
    wait_for_import()
    has_settings = any(name.upper().startswith("MCOMPAT_") for name in os.environ)
    if has_settings or any(name in sys.modules for name in _PACKAGES):
        _start(device_only=False)
