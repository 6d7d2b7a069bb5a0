import pytest

from mcompat.engine import Patch, all_of, always, mentions, not_, package_absent, wrap
from mcompat.engine.plan import decide, plan
from mcompat.engine.selection import Selection, parse_ids
from mcompat.patches.manifest import PATCHES
from mcompat.versions import Installed
from tests.support.toy import add_100

PROBED, UNPROBED = wrap("toy:f", add_100, needed=mentions("x")), wrap("toy:g", add_100)


@pytest.mark.parametrize(
    ("range_", "version", "tried", "reason"),
    [
        ("<0.16", "0.15.3", [PROBED, UNPROBED], "applies when toy is imported"),
        ("<0.16", "0.16.0", [], "for megatron-core <0.16; 0.16.0 is installed"),
        ("<0.16", "0.16.0rc0", [PROBED], ""),
        (">=0.16", "0.16.0rc0", [PROBED, UNPROBED], ""),
        (">=0.16", "0.16.1+abc", [PROBED, UNPROBED], ""),
        (">=0.16", "9.0.0", [], "newer than the newest tested release, 0.21.0, and no probe can confirm it"),
        (">=0.16", "unknown", [PROBED], ""),
        (">=0.16", None, [], "megatron-core is not installed"),
    ],
)
def test_the_range_selects_and_only_probes_run_in_doubt(range_, version, tried, reason):
    patch = Patch("id", "symptom", {"megatron-core": range_}, [PROBED, UNPROBED])
    decision = decide(patch, Selection(defaults=True), lambda name: version and Installed(name, version, ""))
    assert list(decision.actions) == tried
    assert reason in decision.status.reason


@pytest.mark.parametrize(
    ("probes", "tried"),
    [
        ({"needed": always}, False),
        ({"needed": all_of(package_absent("apex"), not_(package_absent("torch")))}, False),
        ({"needed": all_of(package_absent("apex"), mentions("x"))}, True),
        ({"needed": package_absent("apex"), "confirm": mentions("x")}, True),
    ],
)
def test_only_a_look_at_the_code_counts_on_an_untested_release(probes, tried):
    patch = Patch("id", "symptom", {"megatron-core": ">=0.16"}, [wrap("toy:f", add_100, **probes)])
    assert bool(decide(patch, Selection(defaults=True), lambda name: Installed(name, "9.0", "")).actions) is tried


def test_every_patch_with_an_open_range_has_a_probe():
    everything = Selection(named=frozenset(patch.id for patch in PATCHES))
    decisions = plan(PATCHES, everything, lambda name: Installed(name, "99.0", ""))
    assert [each.status.id for each in decisions if "no probe" in each.status.reason] == [], "give it confirm="


def test_an_opt_in_patch_needs_its_name():
    patch = Patch("id", "symptom", {}, [PROBED], opt_in=True)
    assert decide(patch, Selection(defaults=True), print).status.reason == "opt-in: set MCOMPAT_ENABLE=id"
    assert decide(patch, Selection(named=frozenset({"id"})), print).status.state == "pending"


def test_a_former_id_selects_the_patches_that_took_its_place():
    patches = [Patch(id_, "", {}, [], formerly=old) for id_, old in (("a", ["x", "y"]), ("b", ["y"]), ("c", []))]
    assert [parse_ids(given, patches, "") for given in ("X", "y", "c")] == [{"a"}, {"a", "b"}, {"c"}]
