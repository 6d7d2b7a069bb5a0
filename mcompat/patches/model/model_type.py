"""`ModelType` lacks `encoder_and_decoder` on 0.17 to 0.19, and `retro_encoder` and `retro_decoder` on 0.16 to 0.19.

Frameworks compare with them while building every model. They come back as members with the values that 0.13 and 0.20
give them. As on 0.20, nothing in Megatron acts on them.
"""

from __future__ import annotations

import inspect
from typing import Any

from mcompat.engine import Action, Journal, Patch, custom
from mcompat.patches._declare import on


def _member(enum_target: str, name: str, value: int, range_: str) -> Action:
    def install(enum: Any, journal: Journal) -> None:
        member = object.__new__(enum)
        vars(member).update(_name_=name, _value_=value, __objclass__=enum, _sort_order_=value)
        journal.set(enum, name, member)
        # After the attribute, and undone before it: an enum refuses to set or delete a member.
        enum._member_map_[name] = enum._value2member_map_[value] = member
        journal.on_undo(lambda: (enum._member_map_.pop(name), enum._value2member_map_.pop(value)))

    def absent(enum: Any) -> bool:
        return name not in enum.__members__ and inspect.getattr_static(enum, name, None) is None

    return custom(enum_target, install, needed=absent, when=on(range_))


_CORE, _TRANSFORMER = "megatron.core.enums:ModelType", "megatron.core.transformer.enums:ModelType"
_MEMBERS = [
    (_CORE, "encoder_and_decoder", 2, ">=0.17"),
    (_CORE, "retro_encoder", 3, ""),
    (_CORE, "retro_decoder", 4, ""),
    (_TRANSFORMER, "encoder_and_decoder", 2, ">=0.17"),
]

PATCH = Patch(
    id="model-type-members",
    symptom="AttributeError: type object 'ModelType' has no attribute 'encoder_and_decoder'",
    when=on(">=0.16,<0.20"),
    actions=[_member(*member) for member in _MEMBERS],
    covers=[f"{enum}.{name}" for enum, name, *_ in _MEMBERS],
)
