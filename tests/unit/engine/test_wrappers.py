import copy
import dataclasses
import functools
import inspect
import pickle

import pytest
import wrapt

from mcompat import PatchError
from mcompat.engine import lacks_parameter, wrap
from tests.support.toy import add_100, patch


def test_a_wrapper_is_a_plain_function_that_shows_its_keyword(toy):
    toy.apply()
    double = toy.load().double
    assert inspect.isfunction(double)
    assert (double.__name__, double.__doc__, str(inspect.signature(double))) == (
        "double",
        "Twice x.",
        "(x, *, extra=0)",
    )
    assert pickle.loads(pickle.dumps(double)) is copy.deepcopy(double) is double


def test_a_proxy_is_refused(toy):
    toy.apply(patch(wrap("toy.maths:double", lambda f: wrapt.FunctionWrapper(f, print))), strict=True)
    with pytest.raises(PatchError, match="plain function"):
        toy.load()


def test_every_kind_of_method_keeps_its_kind(toy):
    engine = toy.apply(
        patch(*(wrap(f"toy.maths:Base.{name}", add_100) for name in ("value", "static", "named", "size")))
    )
    child = toy.load().Child()
    assert (child.value(), child.static(), child.named(), child.size) == (101, 101, 101, 101)
    engine.revert()
    assert (child.value(), child.static(), child.named(), child.size) == (1, 1, 1, 1)


def test_an_inherited_method_follows_a_later_change_to_its_base(toy):
    engine = toy.apply(patch(wrap("toy.maths:Child.value", add_100)))
    maths = toy.load()
    assert (maths.Base().value(), maths.Child().value()) == (1, 101)
    maths.Base.value = lambda self: 2
    assert maths.Child().value() == 102
    engine.revert()
    assert "value" not in vars(maths.Child)


def test_a_cached_function_is_wrapped_outside_its_cache(toy):
    toy.write("maths", "import functools\n@functools.lru_cache\ndef double(x): return 2 * x")
    toy.apply(patch(wrap("toy.maths:double", lambda f: lambda x, unhashable: f(x))))
    double = toy.load().double
    assert double(1, []) == double(1, {}) == 2
    assert double.cache_info().hits == 1


def test_applying_twice_wraps_once_however_many_patches_are_stacked(toy):
    engine = toy.apply(*(patch(id=f"plus-{index}") for index in range(12)))
    maths = toy.load()
    engine.apply(engine.selection)
    assert maths.double(1) == 1202


def test_skipping_an_inner_patch_keeps_the_outer_one(toy):
    engine = toy.apply(patch(id="inner"), patch(id="outer"))
    user = toy.load("user")
    assert user.double(1) == 202
    engine.apply(dataclasses.replace(engine.selection, skipped=frozenset({"inner"})))
    assert (user.double(1), toy.states()) == (102, ["disabled", "applied"])


def by_closure(original):
    return lambda *args, **kwargs: -original(*args, **kwargs)


def by_wraps(original):
    return functools.wraps(original)(by_closure(original))


def by_global(original):
    global _saved
    _saved = original

    def negated(*args, **kwargs):
        return -_saved(*args, **kwargs)

    return negated


def by_wrapt(original):
    return wrapt.FunctionWrapper(original, lambda wrapped, instance, args, kwargs: -wrapped(*args, **kwargs))


STYLES = [by_closure, by_wraps, by_global, by_wrapt]


@pytest.mark.parametrize("theirs", STYLES)
def test_a_patch_beneath_another_tools_wrapper_is_neither_repeated_nor_torn_out(toy, theirs):
    engine = toy.apply()
    maths = toy.load()
    ours = maths.double
    maths.double = theirs(ours)
    engine.apply(engine.selection)
    assert (maths.double(1), toy.states()) == (-102, ["applied"])
    with pytest.raises(PatchError, match=r"cannot undo plus \(toy.maths:double\)"):
        engine.revert()
    assert maths.double(1) == -102
    maths.double = ours
    engine.revert()
    assert maths.double(1) == 2


@pytest.mark.parametrize("theirs", STYLES)
def test_a_patch_goes_around_another_tools_wrapper_and_probes_through_it(toy, theirs):
    maths = toy.load()
    maths.double = theirs(maths.double)
    unneeded = patch(wrap("toy.maths:double", add_100, needed=lacks_parameter("x")), id="unneeded")
    engine = toy.apply(unneeded, patch())
    assert (maths.double(1), toy.states()) == (98, ["not-needed", "applied"])
    assert list(inspect.signature(maths.double).parameters) == ["x", "extra"]
    engine.revert()
    assert maths.double(1) == -2


def test_a_replaced_patch_is_noticed_and_put_back_around_the_new_target(toy):
    engine = toy.apply()
    maths = toy.load()
    maths.double = lambda x: 3 * x
    assert toy.states() == ["replaced"]
    engine.apply(engine.selection)
    assert (maths.double(1), toy.states()) == (103, ["applied"])
    engine.revert()
    assert maths.double(1) == 3


def test_a_wrapper_that_rejects_our_keyword_counts_as_a_replacement(toy):
    def accept_extra(original):
        return lambda *args, extra=0, **kwargs: original(*args, **kwargs) + extra

    engine = toy.apply(patch(wrap("toy.maths:double", accept_extra)))
    maths = toy.load()
    ours = maths.double
    maths.double = functools.wraps(ours)(lambda x: -ours(x))
    assert toy.states() == ["replaced"]
    engine.apply(engine.selection)
    assert (maths.double(1, extra=10), toy.states()) == (8, ["applied"])
