import pytest

from mcompat.engine import Patch, always, wrap
from mcompat.engine.plan import decide
from mcompat.engine.selection import Selection
from mcompat.versions import Installed
from tests.support.toy import add_100

PROBED, UNPROBED = wrap("toy:f", add_100, needed=always), wrap("toy:g", add_100)


@pytest.mark.parametrize(
    ("range_", "version", "tried", "reason"),
    [
        ("<0.16", "0.15.3", [PROBED, UNPROBED], "applies when toy is imported"),
        ("<0.16", "0.16.0", [], "for megatron-core <0.16; 0.16.0 is installed"),
        ("<0.16", "0.16.0rc0", [PROBED], ""),
        (">=0.16", "0.16.0rc0", [PROBED, UNPROBED], ""),
        (">=0.16", "0.16.1+abc", [PROBED, UNPROBED], ""),
        (">=0.16", "9.0.0", [PROBED], ""),
        (">=0.16", "unknown", [PROBED], ""),
        (">=0.16", None, [], "megatron-core is not installed"),
    ],
)
def test_the_range_selects_and_only_probes_run_in_doubt(range_, version, tried, reason):
    patch = Patch("id", "symptom", {"megatron-core": range_}, [PROBED, UNPROBED])
    decision = decide(patch, Selection(defaults=True), lambda name: version and Installed(name, version, ""))
    assert list(decision.actions) == tried
    assert reason in decision.status.reason


def test_an_opt_in_patch_needs_its_name():
    patch = Patch("id", "symptom", {}, [PROBED], opt_in=True)
    assert decide(patch, Selection(defaults=True), print).status.reason == "opt-in: set MCOMPAT_ENABLE=id"
    assert decide(patch, Selection(named=frozenset({"id"})), print).status.state == "pending"
