"""Other tools that patch Megatron, for the tests of working beside them."""

import functools
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import FunctionType


def wrapper(original):
    @functools.wraps(original)
    def theirs(*args, **kwargs):
        return original(*args, **kwargs)

    theirs.beneath = original
    return theirs


def bare_wrapper(original):
    """Without `functools.wraps`, as most frameworks write theirs."""

    def theirs(*args, **kwargs):
        return original(*args, **kwargs)

    theirs.beneath = original
    return theirs


def rewrite(function):
    """A function with the same body that does not call the original, as a tool's own implementation is."""
    theirs = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    theirs.__kwdefaults__, theirs.beneath = function.__kwdefaults__, None
    return theirs


class Repatcher:
    """Patches as MindSpeed does: it remembers what it found first, and builds on that again at each later round."""

    def __init__(self):
        self._first = {}

    def patch(self, changes):
        """`changes` maps a dotted name to a replacement, or to one of the wrappers above."""
        for target, change in changes.items():
            path, _, name = target.rpartition(".")
            owner = sys.modules.get(path) or pkgutil.resolve_name(path)
            current = getattr(owner, name)
            first = self._first.setdefault(target, current)
            new = change(first) if change in (wrapper, bare_wrapper) else change
            setattr(owner, name, new)
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get(name) is current:
                    setattr(module, name, new)


class MindSpeed:
    """MindSpeed's own patch manager. The rest of MindSpeed needs Ascend's torch_npu."""

    def __init__(self):
        source = Path(os.environ["MINDSPEED_CHECKOUT"], "mindspeed", "patch_utils.py")
        spec = importlib.util.spec_from_file_location("mindspeed_patch_utils", source)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._manager = module.MindSpeedPatchesManager

    def patch(self, changes):
        self._manager.remove_patches()
        for target, change in changes.items():
            self._manager.register_patch(target, change)
        self._manager.apply_patches()


def tool():
    return MindSpeed() if "MINDSPEED_CHECKOUT" in os.environ else Repatcher()
