"""Turn the tables of neutral values into fields that refuse every other value."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mcompat.engine import Action, refuse
from mcompat.engine.fields import Field, add_fields
from mcompat.patches.config.neutral_values import Inert, OneOf, Table


def is_among(value: Any, neutral: Sequence[Any]) -> bool:
    if value is None:
        return any(other is None or other is False for other in neutral)
    # A dtype is listed by its name, since the tables import no torch.
    return any((other is not None and (value == other) is True) or str(value) == other for other in neutral)


def only(
    name: str, neutral: Sequence[Any], since: str | None = None, until: str | None = None
) -> Callable[[Any], None]:
    """A check that refuses a field or keyword at any value but the neutral ones."""

    def check(value: Any) -> None:
        if not is_among(value, neutral):
            why = f"it behaves as with {name}={neutral[0]!r}"
            refuse(f"{name}={reprlib.repr(value)}", since=since, until=until, why=why)

    return check


def _fields(table: Table, readable: Sequence[str]) -> Iterator[Field]:
    for (since, until), entries in table.items():
        for name, entry in entries.items():
            if isinstance(entry, Inert):
                yield Field(name, entry.default, readable=name in readable)
            else:
                neutral = entry.values if isinstance(entry, OneOf) else [entry]
                yield Field(name, neutral[0], only(name, neutral, since, until), readable=name in readable)


def accept(target: str, table: Table, *honoured: Field, readable: Sequence[str] = ()) -> Action:
    """`honoured` overrides the table. `readable` names the fields that published code reads without a guard."""
    return add_fields(target, lambda: [*_fields(table, readable), *honoured])


def renamed(old: str, new: str, default: Any) -> tuple[Field, Field]:
    return Field(old, default, same_as=new, readable=True), Field(new, default, same_as=old, readable=True)


def keywords(tables: Mapping[str, Table], inert: bool) -> list[str]:
    """For `covers` and `refuses`."""
    return [
        f"{target}({name})"
        for target, table in tables.items()
        for entries in table.values()
        for name, entry in entries.items()
        if isinstance(entry, Inert) is inert
    ]
