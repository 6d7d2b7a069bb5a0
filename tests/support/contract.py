"""Put patches through each order of import, apply, revert and reload, and list what went wrong for each.

All patches go through a scenario together, as they do in use: one process for each patch would take hours.
"""

import contextlib
import importlib
import os
import pickle
import sys
import traceback
import types
import warnings
from collections import defaultdict

import torch

import mcompat
from mcompat.engine.fields import is_shared_method
from mcompat.engine.plan import plan
from mcompat.engine.selection import CPU_DEVICE, Selection
from mcompat.engine.signatures import unbound
from mcompat.patches.manifest import PATCHES
from mcompat.versions import Installed, installed, matches
from mcompat.versions.locate import find_spec
from mcompat.versions.table import CORE, CORE_RELEASES
from tests.support import examples, models
from tests.support.processes import fresh

_EVERYTHING = Selection(defaults=True, named=frozenset(patch.id for patch in PATCHES))
# Wheels hold megatron.training only from 0.17.
_ABSENT = () if find_spec("megatron.training") else ("megatron.training",)
_ABSENT += () if find_spec("megatron.legacy") else ("megatron.legacy",)  # only in checkouts
_ACTIONS = {
    decision.status.id: actions
    for decision in plan(PATCHES, _EVERYTHING, installed)
    if (actions := [action for action in decision.actions if not action.module.startswith(_ABSENT)])
}


def patch_ids(package=None):
    """The patches whose ranges select them here; with `package`, only those gated on it."""
    gated = {p.id for p in PATCHES if any(package in when for when in (p.when, *(a.when for a in p.actions)))}
    return [id_ for id_ in _ACTIONS if package is None or id_ in gated]


def selected(request):
    """The ids that this run tests, so that `-k ID` pays for one patch's examples and not for all."""
    return [item.callspec.params["patch_id"] for item in request.session.items if item.parent is request.node]


def changed_here(ids):
    """Those of the patches that have an action here which they lack on the release before."""
    before = [release for release in CORE_RELEASES if matches(f">{release}")][-1:]

    def lookup(package):
        return Installed(CORE, before[0], "") if package == CORE else installed(package)

    earlier = {d.status.id: d.actions for d in plan(PATCHES, _EVERYTHING, lookup)} if before else {}
    return [id_ for id_ in ids if any(action not in earlier.get(id_, ()) for action in _ACTIONS[id_])]


def _modules(ids):
    return list(dict.fromkeys(action.module for id_ in ids for action in _ACTIONS[id_]))


def _steps():
    from mcompat._api import ENGINE

    return [step for step in ENGINE.ledger.current() if step.applied]


def _edits():
    return [(step.patch.id, edit) for step in _steps() for edit in step.journal.edits]


def _states():
    return {status.id: (status.state, status.reason) for status in mcompat.status()}


def _turn_on(ids):
    os.environ.update(MCOMPAT_DEVICE="cpu", MCOMPAT_ENABLE=",".join(p.id for p in PATCHES if p.opt_in and p.id in ids))
    mcompat.apply(strict=False)


def _import(modules):
    """Returns the modules that cannot be imported, with the errors."""
    errors = {}
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


def _wrappers():
    """For each patch, the functions that it put in the place of others."""
    found = defaultdict(list)
    for id_, edit in _edits():
        new = unbound(edit.new)
        # The constructors that take added fields are shared by all patches of a class, and are the engine's to test.
        if type(new) is types.FunctionType and hasattr(new, "__wrapped__") and not is_shared_method(new):
            found[id_] += [] if edit.name == "__getattr__" else [new]
    return found


@contextlib.contextmanager
def _watching(wrappers, reached):
    """Add to `reached` each patch that has one of its `wrappers` called."""
    owners = {}
    for id_, functions in wrappers.items():
        for function in functions:
            function.__code__ = function.__code__.replace()  # wrappers from one factory share their code
            owners[id(function.__code__)] = id_
    waiting = set(owners.values())

    def on_call(frame, event, argument):
        if id_ := owners.get(id(frame.f_code)):
            reached.add(id_)
            if waiting <= reached:
                sys.settrace(None)

    sys.settrace(on_call if waiting else None)
    try:
        yield
    finally:
        sys.settrace(None)


def _run_example(example, compiled=False):
    models.initialize()
    torch.manual_seed(0)
    try:
        return example.run(compiled)
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        return RuntimeError(f"{example.name} raised {type(error).__name__}: {error}")


def _examples(ids):
    """Each example of an applied patch, with the patches that it serves."""
    states, served = _states(), defaultdict(list)
    for id_ in ids:
        for example in examples.of(id_) if states[id_][0] == "applied" else ():
            served[example].append(id_)
    return served.items()


def _run_examples(ids, compiled=False):
    results = {}
    for example, served in _examples(ids):
        if example.compiles or not compiled:
            results |= dict.fromkeys(((id_, example.name) for id_ in served), _run_example(example, compiled))
    return results


def _first_run(ids, findings):
    """Also requires of each patch that wraps a function a call that reaches a wrapper of its own."""
    results, reached, wrappers = {}, set(), _wrappers()
    for example, served in _examples(ids):
        with _watching({id_: wrappers[id_] for id_ in served}, reached):
            results |= dict.fromkeys(((id_, example.name) for id_ in served), _run_example(example))
    for id_ in ids:
        if wrappers[id_] and id_ not in reached:
            names = ", ".join(dict.fromkeys(wrapper.__qualname__ for wrapper in wrappers[id_]))
            findings[id_].append(f"no @example({id_!r}) calls any of {names}: see docs/contributing.md")
    return results


def _same(left, right):
    if isinstance(left, torch.Tensor):
        return isinstance(right, torch.Tensor) and torch.equal(left, right)
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, (list, tuple)):
        return len(left) == len(right) and all(map(_same, left, right))
    return left == right


def _compare(findings, scenario, expected, actual):
    for key in expected.keys() & actual.keys():
        id_, name = key
        if isinstance(actual[key], Exception):
            findings[id_].append(f"{scenario}: {actual[key]}")
        elif not isinstance(expected[key], Exception) and not _same(expected[key], actual[key]):
            findings[id_].append(f"{scenario}: {name} gave {actual[key]!r}, not {expected[key]!r}")


def _check_installed_objects(findings):
    for id_, edit in _edits():
        function = unbound(edit.new)
        if vars(edit.owner).get(edit.name) is not edit.new or not isinstance(function, (types.FunctionType, type)):
            continue
        where = f"{edit.owner.__name__}.{edit.name}"
        if torch._dynamo.eval_frame.innermost_fn(function) is not function:
            findings[id_].append(f"torch.compile would skip {where}")
        if id_ != CPU_DEVICE and not isinstance(edit.new, (property, classmethod)):
            try:
                assert pickle.loads(pickle.dumps(function)) is function
            except Exception as error:
                findings[id_].append(f"{where} does not survive pickling: {error}")


def _check_revert(findings):
    edits = _edits()
    first = {}
    for id_, edit in edits:
        first.setdefault((id(edit.owner), edit.name), (id_, edit))
    mcompat.revert()
    for id_, edit in first.values():
        if vars(edit.owner).get(edit.name, edit.old) is not edit.old:
            findings[id_].append(f"revert left {edit.owner.__name__}.{edit.name} patched")
    ours = {id(edit.new): id_ for id_, edit in edits if edit.has_copies}
    for name, module in list(sys.modules.items()):
        for key, value in vars(module).items() if name.startswith(("megatron", "mbridge")) else ():
            if id(value) in ours:
                findings[ours[id(value)]].append(f"revert left a patched copy in {name}.{key}")


def _ask_confirm_probes(findings):
    """The engine asks them only on untested releases. One that fails on a tested release could confirm nothing."""
    from mcompat._api import ENGINE

    is_needed = ENGINE._is_needed

    def and_confirmed(patch, action, module, fit):
        needed = is_needed(patch, action, module, fit)
        if needed and action.confirm and not action.confirm(module):
            findings[patch.id].append(f"confirm= does not recognise {action.target} on this tested release")
        return needed

    ENGINE._is_needed = and_confirmed


def _early(ids, folder, to_compile):
    examples.load(folder)
    warnings.simplefilter("ignore")
    findings = defaultdict(list)
    _ask_confirm_probes(findings)
    _turn_on(ids)
    unimportable = _import(_modules(ids))
    states = _states()
    for id_ in ids:
        blocked = [unimportable[a.module] for a in _ACTIONS[id_] if a.module in unimportable]
        if states[id_][0] not in ("applied", "not-needed"):
            findings[id_].append(f"early import: {states[id_]} {blocked or ''}")
    results = _first_run(ids, findings)
    _compare(findings, "early import", results, results)
    _compare(findings, "compiled", results, _run_examples(to_compile, compiled=True))
    _check_installed_objects(findings)

    before = _edits()
    mcompat.apply()
    for id_, _ in set(_edits()) ^ set(before):
        findings[id_].append("a second apply() changed a target")

    # Megatron's process groups live in a module's globals, so from here on no example can run.
    for name in _modules(ids):
        if name.startswith(("megatron", "mbridge")) and name not in unimportable:
            importlib.reload(sys.modules[name])
            for step in _steps():
                if step.action.module == name and step.displaced():
                    findings[step.patch.id].append(f"reloading {name} lost the patch")
    for id_, state in _states().items():
        if id_ in ids and states[id_][0] == "applied" and state[0] in ("failed", "pending"):
            findings[id_].append(f"after a reload: {state}")
    return dict(findings), states, results


def _late(ids, folder, early_states, early_results):
    examples.load(folder)
    warnings.simplefilter("ignore")
    findings = defaultdict(list)
    # A patch that lets an import succeed cannot come after that import.
    import_fixes = [p.id for p in PATCHES if any(a.around or a.verb.endswith("module") for a in p.actions)]
    mcompat.apply(only=[CPU_DEVICE, *import_fixes])
    _import(_modules(ids))
    for scenario in ("late import", "revert and apply"):
        _turn_on(ids)
        _import(_modules(ids))
        for id_, state in _states().items():
            if (
                id_ in ids
                and state[0] != early_states[id_][0]
                and not (scenario != "late import" and id_ in import_fixes)
            ):
                findings[id_].append(f"{scenario}: {state}, but {early_states[id_][0]} after an early import")
        _compare(findings, scenario, early_results, _run_examples(ids))
        _check_revert(findings)
    return dict(findings)


def check(ids, folder, to_compile=None):
    """Each patch's findings; an empty list means that it keeps the contract. `folder` holds the examples."""
    with contextlib.redirect_stdout(None):
        early, states, results = fresh(_early, ids, folder, ids if to_compile is None else to_compile, distributed=True)
        late = fresh(_late, ids, folder, states, results, distributed=True)
    return {id_: early.get(id_, []) + late.get(id_, []) for id_ in ids}
