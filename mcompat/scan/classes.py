"""Attribute lookup on classes and their instances, through Megatron's bases and the program's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mcompat.scan.terms import Class, Function
from mcompat.scan.values import Callee, Foreign, Instance, Known, Problem, Value

if TYPE_CHECKING:
    from mcompat.scan.world import World

_EMPTY_BASES = {Foreign(name) for name in ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")}
_ENUMS = {Foreign(name) for name in ("enum.Enum", "enum.IntEnum", "enum.StrEnum")}
_TORCH_MODULE = Foreign("torch.nn.Module")
# Those of its members that some Megatron class defines too, and so would seem to come and go.
_TORCH_MODULE_MEMBERS = (
    *("_apply", "_buffers", "_load_from_state_dict", "_save_to_state_dict", "apply", "buffers", "extra_repr"),
    *("forward", "get_buffer", "get_extra_state", "load_state_dict", "modules", "parameters", "register_module"),
    *("set_extra_state", "state_dict", "train", "type", "zero_grad"),
)


def linearize(world: World, cls: Class) -> list[Value]:
    """The class and its bases in the order of lookup. None is a base that could not be resolved."""
    order: list[Value] = [cls]
    for base in map(world.likely, cls.bases):
        if isinstance(base, Class):
            order += lineage(world, base)
        elif not isinstance(base, Foreign):
            order.append(None)
        elif base not in _EMPTY_BASES:
            order.append(base)
    # A shared base comes after everything that derives from it.
    return list(dict.fromkeys(reversed(order)))[::-1]


def lineage(world: World, owner: Class | Instance) -> Sequence[Value]:
    cls, skip = (owner.cls, owner.skip) if isinstance(owner, Instance) else (owner, 0)
    known = world.value(cls.lineage)
    order: list[Value] = known.value if isinstance(known, Known) else [cls, None]
    return order[skip:]


def readable_bases(world: World, owner: Class | Instance) -> list[Class]:
    return [base for base in lineage(world, owner) if isinstance(base, Class)]


def construct(world: World, cls: Class) -> Instance | None:
    is_factory = any("__new__" in base.members for base in readable_bases(world, cls))
    return None if is_factory else Instance(cls, exact=True)


def member(world: World, owner: Class | Instance, name: str) -> Value:
    if isinstance(owner, Instance) and name == "__class__":
        return owner.cls
    bases, is_instance = lineage(world, owner), isinstance(owner, Instance)
    hidden = False  # by an earlier base that we cannot read
    for index, base in enumerate(bases):
        if not isinstance(base, Class):
            hidden = True
        elif name == "__init__" and name not in base.members and base.fields is not None:
            return None if hidden else _generated_init(bases[index:], is_instance)
        elif is_instance and name in base.attributes:
            value = None if hidden else world.settled(base.attributes[name])
            return Instance(value.cls) if isinstance(value, Instance) else value  # other code may assign it too
        elif name == "__init__" and hands_on(world, base.members.get(name)):
            continue
        elif name in base.members:
            return None if hidden else _bind(world, world.settled(base.members[name]), owner)
    core = [base for base in bases if isinstance(base, Class) and world.is_megatron(base.location)]
    if not core or name.startswith("__") or any(may_provide(base, name) for base in bases):
        return None
    short = core[0].location.partition(":")[2]
    is_enum = not is_instance and not name.startswith("_") and any(base in _ENUMS for base in bases)
    missing = Problem("attribute", f"{short}.{name}", f"{short} has no {name}", "AttributeError", certain=is_enum)
    return world.supplied(*(f"{base.location}.{name}" for base in core)) or missing


def hands_on(world: World, function: object) -> bool:
    """Whether it is a method of Megatron's that takes anything, to give it to a base class or to `forward`."""
    anything = ("self", "*args", "**kwargs")
    return isinstance(function, Function) and function.parameters == anything and world.is_megatron(function.location)


def may_provide(base: Value, name: str) -> bool:
    if isinstance(base, Class):
        return "__getattr__" in base.members
    if base == _TORCH_MODULE:
        return name in _TORCH_MODULE_MEMBERS
    return base not in _ENUMS and not (base == Foreign("builtins.str") and not hasattr(str, name))


def _bind(world: World, value: Value, owner: Class | Instance) -> Value:
    if not isinstance(value, Function):
        return value
    to_instance = isinstance(owner, Instance)
    if value.binding == "property":
        return world.settled(value.returns) if to_instance else None
    if value.binding == "class" or (to_instance and value.binding == "plain"):
        return callee(world, value, bound=True, exact=isinstance(owner, Class) or owner.exact)
    return value


def callee(world: World, function: Function, bound: bool = False, exact: bool = True) -> Callee:
    parameters = function.parameters[1:] if bound and function.parameters[:1] != ("*args",) else function.parameters
    real = world.likely(function.forwards_to)
    locations = (function.location, real.location) if isinstance(real, Function) else (function.location,)
    return Callee(function.location.partition(":")[2], parameters, locations, function, exact)


def _generated_init(bases: Sequence[Value], bound: bool) -> Callee | None:
    if not all(isinstance(base, Class) for base in bases):
        return None
    dataclasses = [base for base in bases if isinstance(base, Class) and base.fields is not None]
    fields: dict[str, str] = {} if bound else {"self": "self"}
    for base in reversed(dataclasses):
        for parameter in base.fields or ():
            name = parameter.rstrip("=")
            fields[name] = max(parameter, fields.get(name, ""))  # an inherited default stays
    locations = tuple(f"{base.location}.__init__" for base in dataclasses)
    return Callee(locations[0].partition(":")[2], tuple(fields.values()), locations)
