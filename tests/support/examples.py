"""The real calls that the contract test repeats after each order of import. docs/contributing.md has the rules."""

import functools
import importlib
from collections import defaultdict
from pathlib import Path

import torch

from mcompat.versions import matches

_ROOT = Path(__file__).resolve().parents[2]
_examples = defaultdict(list)


class _Example:
    def __init__(self, call, core):
        self.call, self.core = call, core
        self.name = f"{call.func.__module__}.{call.func.__name__}{call.args or ''}{call.keywords or ''}"
        self.compiles = False  # known after the first run

    def run(self, compiled):
        result = self.call()
        self.compiles = isinstance(result, tuple) and len(result) == 3 and callable(result[0])
        if self.compiles:
            function, args, kwargs = result
            with torch.no_grad():
                result = (torch.compile(function, backend="eager") if compiled else function)(*args, **kwargs)
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), result)


def example(patch_ids, /, *args, core="", **kwargs):
    """Register `function(*args, **kwargs)` as a call of these patches, on the releases in the range `core`."""

    def register(function):
        one = _Example(functools.partial(function, *args, **kwargs), core)
        for patch_id in patch_ids.split():
            _examples[patch_id].append(one)
        return function

    return register


def load(folder):
    """Import the files under tests/`folder` that hold an example."""
    for path in sorted((_ROOT / "tests" / folder).rglob("*.py")):
        if "@example(" in path.read_text():
            importlib.import_module(".".join(path.relative_to(_ROOT).with_suffix("").parts))


def of(patch_id):
    return [example for example in _examples[patch_id] if matches(example.core)]
