"""The add-a-field action, on dataclasses of our own."""

import copy
import dataclasses
import inspect
import pickle
import sys
from dataclasses import asdict, dataclass, field, fields, replace

import pytest

from mcompat import UsageError
from mcompat.engine import Journal
from mcompat.engine.fields import Field, add_fields, given

STANDARD = dict(vars(dataclasses))


@dataclass
class Base:
    size: int
    length: int = 4
    fast: bool = False

    def __post_init__(self):
        self.seen = getattr(self, "colour", None)


@dataclass
class Early(Base):
    depth: int = 1


def not_green(value):
    if value == "green":
        raise NotImplementedError("green")


ADDED = (
    Field("colour", "red", check=not_green),
    Field("shade", "dark", check=not_green, readable=True),
    Field("extent", 4, same_as="length", prefer="length"),
    Field("quick", False, same_as="fast", readable=True),
    Field("double", None, then=lambda instance, value: setattr(instance, "size", 2 * value)),
    Field("size"),
    Field("orphan", same_as="absent"),
)


def install(*added, target="Base"):
    journal = Journal()
    add_fields(f"{__name__}:{target}", lambda: added).install(sys.modules[__name__], journal)
    return journal


@pytest.fixture
def added():
    journal = install(*ADDED)
    yield
    journal.undo()


@pytest.fixture(params=["base", "early subclass", "late subclass", "plain subclass"])
def cls(request, added):
    @dataclass(kw_only=True)
    class Late(Early):
        width: int = 2

    class Plain(Late):
        pass

    return {"base": Base, "early subclass": Early, "late subclass": Late, "plain subclass": Plain}[request.param]


def test_a_field_survives_every_way_of_copying(cls):
    made = cls(1, colour="blue", extent=9)
    state = {name: value for name, value in vars(made).items() if name != "seen"}
    for other in (replace(made), cls(**asdict(made)), cls(**state), copy.copy(made), copy.deepcopy(made)):
        assert (other.colour, other.length, other.seen) == ("blue", 9, "blue")
        assert other == made
    assert replace(made, colour="pink").colour == "pink"
    assert made != cls(1, length=9) == cls(1, length=9, colour="red")
    assert repr(made).endswith(", colour='blue')")


def test_pickles_load_with_and_without_the_action():
    journal = install(*ADDED)
    data = pickle.dumps(Early(1, colour="blue", extent=9))
    assert asdict(pickle.loads(data)) == dict(size=1, length=9, fast=False, depth=1, colour="blue", extent=9)  # noqa: C408
    journal.undo()
    assert (pickle.loads(data).colour, pickle.loads(data).length) == ("blue", 9)


def test_the_class_advertises_only_its_own_fields_and_their_other_names(cls):
    names = {entry.name for entry in ADDED} - {"size"}
    assert names.isdisjoint([f.name for f in fields(cls)] + list(inspect.signature(cls).parameters))
    assert {name for name in names if hasattr(cls, name)} == {"extent", "quick"}
    assert {name for name in names if hasattr(cls(1), name)} == {"shade", "quick"}


def test_an_attribute_that_was_merely_set_means_nothing(cls):
    made = cls(1)
    made.colour, made.extent = "green", 100
    assert (made.extent, made.length, given(made, "colour")) == (100, 4, None)
    assert "colour" not in asdict(made)
    del made.extent
    assert not hasattr(made, "extent")


def test_values_are_checked_and_acted_on(cls):
    with pytest.raises(NotImplementedError):
        cls(1, colour="green")
    with pytest.raises(NotImplementedError):
        cls(1).shade = "green"
    with pytest.raises(TypeError, match="orphan"):
        cls(1, orphan=1)
    assert cls(1, double=3).size == 6


def test_two_names_are_one_field(cls):
    made = cls(1, extent=9)
    made.extent, made.quick = 10, True
    assert (made.length, made.fast) == (10, True)
    made.length = 11
    assert made.extent == 11
    for source in (made, cls(1, length=11)):
        assert [replace(source, **{name: 4}).length for name in ("extent", "length")] == [4, 4]


def test_names_that_disagree(added):
    assert Base(1, extent=9, length=4).length == 4
    assert Base(1, quick=True, fast=False).fast is Base(1, quick=False, fast=True).fast is True
    with pytest.raises(UsageError, match="two names of one field"):
        Base(1, quick="a", fast="b")
    assert replace(Base(1), extent=5, length=4).length == 4
    assert replace(Base(1, fast=True), quick=False).fast is False


def test_the_standard_library_is_left_alone_and_its_answers_are_plain(cls):
    assert vars(dataclasses) == STANDARD
    made = replace(cls(1, extent=9), quick=True)
    assert {type(name) for name in (*asdict(made), *vars(made), *made.__dataclass_fields__)} == {str}
    assert [f.name for f in fields(cls(1))] == [f.name for f in fields(cls)]
    assert list(inspect.signature(cls).parameters) == [f.name for f in fields(cls)]


def test_a_subclass_keeps_its_own_hooks(added):
    calls = []

    class Registered:
        def __init_subclass__(cls, tag=None, **kwargs):
            calls.append(tag)

        def __new__(cls, *args, **kwargs):
            calls.append(kwargs)
            return super().__new__(cls)

    @dataclass
    class Own(Base, Registered, tag="own"):
        def __new__(cls, *args, **kwargs):
            calls.append(args)
            return super().__new__(cls, *args, **kwargs)

    @dataclass
    class Below(Own):
        pass

    assert Below(1, colour="blue").colour == "blue"
    assert calls == ["own", None, (1,), {"colour": "blue"}]


def test_a_subclass_with_slots(added):
    slotted = dataclass(slots=True)(type("Slotted", (Base,), {}))
    assert replace(slotted(1, colour="blue"), extent=7).length == 7


def test_a_subclass_keeps_its_own_meaning_of_a_name(added):
    @dataclass
    class Own(Base):
        extent: int = 0
        colour: str = "green"
        quick: list = field(default_factory=list)

    class Author(Base):
        def __init__(self, *args, **kwargs):
            self.mine = kwargs.pop("colour")
            super().__init__(*args, **kwargs)

    made = Own(1, extent=100, colour="green", quick=[1])
    assert (made.extent, made.length, made.quick, made.fast) == (100, 4, [1], False)
    made = dataclass(init=False)(Author)(1, colour="green", extent=9)
    assert (made.mine, made.length) == ("green", 9)


def test_undoing_stacked_actions_leaves_nothing_behind():
    before = [dict(vars(owner)) for owner in (Base, Early, dataclasses)]
    first, second = install(*ADDED), install(Field("tone"), target="Early")
    late = dataclass(type("Late", (Early,), {}))
    assert late(1, colour="blue", tone=2).tone == 2
    second.undo()
    with pytest.raises(TypeError, match="tone"):
        late(1, colour="blue", tone=2)
    first.undo()
    with pytest.raises(TypeError, match="colour"):
        late(1, colour="blue")
    assert late(1, depth=3).depth == 3
    assert [dict(vars(owner)) for owner in (Base, Early, dataclasses)] == before


def test_the_probe_asks_whether_any_field_is_missing():
    module = sys.modules[__name__]
    assert add_fields(f"{__name__}:Base", lambda: ADDED).needed(module)
    assert not add_fields(f"{__name__}:Base", lambda: ADDED[-2:]).needed(module)
