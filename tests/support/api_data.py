"""Hold scan's API data against the modules that this process has imported."""

import inspect
import sys
import types

from mcompat.scan import api
from mcompat.scan.terms import Class, Function, term_at
from mcompat.scan.values import Instance, Problem, package_of
from mcompat.versions import installed


def named_parameters(function):
    """In the data's notation, where "=" marks a default."""
    parameters = inspect.signature(function).parameters.values() if isinstance(function, types.FunctionType) else ()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self"]
    return {p.name + ("" if p.default is p.empty else "=") for p in named}


def _withdrawn(cls):
    """Scan does not see that `field(init=False)` takes an inherited field out of the constructor."""
    return {f"{name}=" for name, field in getattr(cls, "__dataclass_fields__", {}).items() if not field.init}


def _is_added_by_a_patch(member):
    home = getattr(member, "__globals__", {}).get("__name__", "")
    return home.startswith("mcompat.") and not hasattr(member, "__wrapped__")


def compare_with_imported_modules(package):
    """What is wrong, and how many signatures were compared."""
    world, wrong, compared = api.load().world(installed().version), [], 0
    for name, module in list(sys.modules.items()):
        for key, real in list(vars(module).items()) if package_of(name) == package and module.__name__ == name else ():
            value = world.value(term_at(f"{name}:{key}"))
            if key.startswith("__") or getattr(real, "__module__", None) is None:
                continue
            if real.__module__.startswith("mcompat."):  # a name that a patch supplies
                continue
            if isinstance(value, Problem):
                wrong.append(f"{name}:{key} is not in the data")
            elif isinstance(value, (Class, Function)) and value.location == f"{name}:{key}" and real.__module__ == name:
                members = [m for m in vars(real) if not m.startswith("_")] if isinstance(real, type) else []
                members = [m for m in members if not _is_added_by_a_patch(vars(real)[m])]
                wrong += [f"{key}.{m}" for m in members if isinstance(world.attribute(Instance(value), m), Problem)]
                function = real.__init__ if isinstance(real, type) else real
                callee = world.callee(value)
                if callee and "**kwargs" not in callee.parameters and (found := named_parameters(function)):
                    expected = {p for p in callee.parameters if p.rstrip("=").isidentifier()}
                    compared += 1
                    if difference := (expected ^ found) - {"self", *_withdrawn(real)}:
                        wrong.append(f"{name}:{key} differs in {sorted(difference)}")
    return wrong, compared
