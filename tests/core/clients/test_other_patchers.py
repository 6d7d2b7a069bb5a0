"""Another tool patches every function that we wrap: before us, after us, and again after start-up."""

import collections
import inspect
import sys
from types import FunctionType, ModuleType
from unittest import mock

import pytest
import torch

import mcompat
from mcompat.engine.selection import CPU_DEVICE
from tests.core.clients import patchers
from tests.support import examples, models
from tests.support.processes import patched

# Their examples take milliseconds, and are run some sixty times.
_IN_A_MODEL = (
    "forward-unused-keywords",
    "rotary-keywords",
    "packed-attention",
    "moe-router-dtype",
    "pp-rank",
    "roll-tensor",
)


def _steps_aside(step):
    """Some patches rely on Megatron's own code, and leave another tool's function alone."""
    [edit] = step.journal.edits
    with mock.patch.object(edit.owner, edit.name, patchers.bare_wrapper(edit.old)):
        return bool(step.action.needed) and not step.action.needed(sys.modules[step.action.module])


class Scene:
    """The wrapped targets of this release, and how they behave with mcompat alone."""

    def __init__(self):
        from mcompat._api import ENGINE

        examples.load("core/contract")
        models.initialize()
        self.slots, self.published, self.ids = {}, {}, set()
        for step in ENGINE.ledger.current():
            if step.applied and step.action.verb == "wrap" and step.patch.id != CPU_DEVICE:
                [edit] = step.journal.edits
                prefix = "" if isinstance(edit.owner, ModuleType) else f"{edit.owner.__module__}."
                target = f"{prefix}{edit.owner.__name__}.{edit.name}"
                published = inspect.unwrap(edit.new)
                if inspect.isgeneratorfunction(published):  # unwrapping a context manager leaves no function to copy
                    continue
                if type(edit.new) is FunctionType and type(published) is FunctionType and not _steps_aside(step):
                    self.slots[target], self.published[target] = (edit.owner, edit.name), published
                    self.ids.add(step.patch.id)
        assert self.ids
        self.examples = list(
            dict.fromkeys(example for id_ in _IN_A_MODEL if id_ in self.ids for example in examples.of(id_))
        )
        self.fixes, self.results = self._fixes(), self._results()

    def _layers(self, target):
        layer = getattr(*self.slots[target])
        while layer is not None:
            yield layer
            layer = vars(layer).get("beneath", getattr(layer, "__wrapped__", None))

    def _fixes(self):
        """How many times each of our wrappers stands between a caller and each target."""
        places = ((target, getattr(layer, "__code__", None)) for target in self.slots for layer in self._layers(target))
        return collections.Counter(
            (target, code.co_filename, code.co_firstlineno)
            for target, code in places
            if code and code.co_filename.startswith(mcompat.__path__[0]) and "/engine/" not in code.co_filename
        )

    def _results(self):
        results = {}
        for example in self.examples:
            models.initialize()
            torch.manual_seed(0)
            results[example.name] = repr(example.run(compiled=False))
        return results

    def changes(self, style):
        if style == "rewrite":
            return {target: patchers.rewrite(function) for target, function in self.published.items()}
        return dict.fromkeys(self.slots, getattr(patchers, style))

    def assert_states(self, state):
        assert {s.id: (s.state, s.reason) for s in mcompat.status() if s.id in self.ids and s.state != state} == {}

    def assert_both_are_in_place_once(self):
        self.assert_states("applied")
        assert self._fixes() == self.fixes
        for target in self.slots:
            assert sum("beneath" in vars(layer) for layer in self._layers(target)) == 1, target
        assert self._results() == self.results


def coexist(style, first):
    scene, tool = Scene(), patchers.tool()
    if first == "theirs":
        mcompat.apply(skip=scene.ids)
    for round_ in range(3):
        tool.patch(scene.changes(style))
        if first == "ours" and style != "rewrite":
            scene.assert_both_are_in_place_once()
        elif first == "ours" or round_:
            scene.assert_states("replaced")
        for _ in range(2):
            mcompat.apply()
            scene.assert_both_are_in_place_once()


@pytest.mark.parametrize("first", ["ours", "theirs"])
@pytest.mark.parametrize("style", ["wrapper", "bare_wrapper", "rewrite"])
@pytest.mark.ci("0.11", "0.16", "0.21")
def test_each_fix_ends_up_in_place_exactly_once(style, first):
    patched(coexist, style, first)
