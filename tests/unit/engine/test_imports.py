import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import wrapt

from mcompat import MCompatWarning, PatchError
from mcompat.engine import add, alias, alias_module, always, around_import, provide_module, replace, wrap
from tests.support.toy import add_100, patch


def test_an_early_patch_waits_for_the_import_and_reaches_copies(toy):
    toy.apply()
    assert toy.states() == ["pending"]
    assert "toy" not in sys.modules
    assert toy.load("user").double(1) == 102
    assert [(status.state, status.late) for status in toy.engine.status()] == [("applied", False)]
    assert isinstance(toy.load().__loader__, importlib.machinery.SourceFileLoader)


def test_a_late_patch_reaches_copies_and_says_that_it_was_late(toy):
    user = toy.load("user")
    engine = toy.apply()
    assert user.double(1) == 102
    assert engine.status()[0].late
    engine.revert()
    assert user.double(1) == toy.load().double(1) == 2


def test_a_late_patch_may_leave_its_target_as_it_is(toy):
    user = toy.load("user")
    toy.apply(patch(replace("toy.maths:double", lambda old: old)), patch(id="second"), patch(id="third"))
    assert user.double(1) == 202


def test_patching_an_imported_name_leaves_its_definition_alone(toy):
    user = toy.load("user")
    toy.apply(patch(wrap("toy.user:double", add_100)))
    assert (user.double(1), toy.load().double(1)) == (102, 2)


def test_the_sweep_wakes_no_lazy_module(toy):
    toy.write("lazy", "raise SystemExit('imported')")
    toy.load()
    spec = importlib.util.find_spec("toy.lazy")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules["toy.lazy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["toy.lazy"])
    toy.apply()
    assert toy.states() == ["applied"]


def test_a_reload_is_patched_once_and_can_be_reverted(toy):
    engine = toy.apply(patch(), patch(add("toy.maths:new", lambda: 7), id="new"))
    user, maths = toy.load("user"), importlib.reload(toy.load())
    assert (maths.double(1), user.double(1), maths.new) == (102, 102, 7)
    assert toy.states() == ["applied", "applied"]
    engine.revert()
    assert (maths.double(1), user.double(1), hasattr(maths, "new")) == (2, 2, False)


def broken(original):
    raise ValueError("the cause")


def test_a_failed_patch_is_rolled_back_whole_and_warns_once(toy):
    failing = patch(wrap("toy.maths:double", add_100), wrap("toy.user:double", broken))
    engine = toy.apply(failing, patch(id="stacked"))
    with pytest.warns(MCompatWarning, match="'plus' failed.*the cause") as caught:
        assert toy.load("user").double(1) == 102
        engine.apply(engine.selection)
    assert len(caught) == 1
    assert toy.load().double(1) == 102
    assert toy.states() == ["failed", "applied"]


@pytest.mark.parametrize("loud", [{"strict": True}, {"env_strict": True}, {"named": frozenset({"plus"})}])
def test_a_loud_failure_fails_a_retried_import_too(toy, loud):
    toy.apply(patch(wrap("toy.maths:double", broken)), **loud)
    for _ in range(2):
        with pytest.raises(PatchError, match="the cause"):
            toy.load()


def test_a_missing_target_is_a_failure(toy):
    toy.apply(patch(wrap("toy.maths:absent", add_100, needed=always)), strict=True)
    with pytest.raises(PatchError, match="absent"):
        toy.load()


def test_wrapts_hooks_still_fire(toy):
    seen = []
    toy.apply()
    wrapt.register_post_import_hook(lambda module: seen.append(module.__name__), "toy.maths")
    assert toy.load().double(1) == 102
    assert seen == ["toy.maths"]


def test_a_module_that_turns_the_engine_on_is_not_patched_half_built(toy, monkeypatch):
    toy.write("maths", "import starter; starter.start()\ndef double(x): return 2 * x")
    monkeypatch.setitem(sys.modules, "starter", types.SimpleNamespace(start=lambda: toy.apply(strict=True)))
    maths = toy.load()
    assert toy.states() == ["applied"]
    assert maths.double(1) == 102


def test_an_import_can_be_rescued(toy):
    @contextlib.contextmanager
    def placeholder():
        sys.modules["absent_dependency"] = types.ModuleType("absent_dependency")
        yield
        del sys.modules["absent_dependency"]

    toy.write("needy", "import absent_dependency\nanswer = 42")
    toy.apply(patch(around_import("toy.needy", placeholder)))
    assert toy.load("needy").answer == 42
    assert "absent_dependency" not in sys.modules


def test_a_factory_may_import_while_another_thread_imports(toy):
    toy.write("slow", "import time; time.sleep(0.05)\nimport toy.user")

    def importing(original):
        toy.load("other")
        return add_100(original)

    toy.write("other", "import time; time.sleep(0.05)")
    toy.apply(patch(wrap("toy.maths:double", importing)), strict=True)
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(toy.load, name) for name in ("slow", "other", "user")]:
            future.result(timeout=60)
    assert toy.load("user").double(1) == 102


def test_a_moved_package_is_the_same_object_from_every_thread(toy):
    toy.write("new/__init__", "")
    toy.write("new/inner", "class Thing: pass")
    engine = toy.apply(patch(alias_module("toy.old", "toy.new")))
    start = threading.Barrier(8)

    def load(_):
        start.wait()
        return toy.load("old.inner")

    toy.load()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(load, range(8))) == {toy.load("new.inner")}
    assert toy.load("old") is toy.load("new")
    assert toy.load("new").__spec__.name == "toy.new"
    engine.revert()
    with pytest.raises(ModuleNotFoundError):
        toy.load("old")


def test_supplied_names_load_their_source_on_first_use(toy):
    toy.write("empty", "")
    toy.apply(
        patch(alias("toy.empty:twice", "toy.maths:double"), provide_module("toy.gone", {"f": "toy.maths:double"}))
    )
    empty, gone = toy.load("empty"), toy.load("gone")
    assert "toy.maths" not in sys.modules
    assert empty.twice is gone.f is toy.load().double
    assert not hasattr(empty, "other") and not hasattr(gone, "other")


def test_what_exists_is_not_supplied(toy):
    toy.apply(patch(alias_module("toy.user", "toy.maths"), add("toy.maths:double", lambda: None)))
    assert toy.load("user").__name__ == "toy.user"
    assert toy.states() == ["not-needed"]


def test_a_removed_hook_comes_back_with_the_next_package(toy):
    saved = list(sys.meta_path)
    toy.apply(patch(), patch(alias_module("toy.old", "toy.maths"), id="moved"))
    sys.meta_path[:] = saved
    assert toy.load("old").double(1) == toy.load("user").double(1) == 102
    sys.meta_path[:] = saved
    del sys.modules["toy.old"]
    assert toy.states() == ["applied", "applied"]
    assert toy.load("old") is toy.load()


def test_a_finder_that_goes_first_does_not_hide_imports(toy):
    toy.apply()
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
    assert toy.load().double(1) == 102


def test_a_module_that_slipped_past_is_patched_with_a_warning(toy):
    saved = list(sys.meta_path), list(sys.path_hooks)
    toy.apply()
    sys.meta_path, sys.path_hooks = saved
    user = toy.load("user")
    with pytest.warns(MCompatWarning, match="toy.maths was imported unpatched"):
        assert toy.states() == ["applied"]
    assert user.double(1) == 102


def test_a_replacement_that_a_patch_file_defines_survives_a_revert(toy, monkeypatch):
    file = types.ModuleType("mcompat.patches.toy")
    exec("def triple(x): return 3 * x", vars(file))
    monkeypatch.setitem(sys.modules, file.__name__, file)
    user = toy.load("user")
    for _ in range(2):
        engine = toy.apply(patch(replace("toy.maths:double", lambda _: file.triple)))
        assert user.double(1) == 3
        engine.revert()
        assert user.double(1) == 2
