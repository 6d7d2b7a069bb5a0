import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcompat import UsageError
from mcompat.versions.ranges import Fit, fit, parse, untested

seeded = settings(derandomize=True, database=None, deadline=None)
releases = st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 4))
final_suffixes = st.sampled_from(["", "+abc123", ".post1", "+cu128.x", "-nvidia build 7"])
snapshot_suffixes = st.sampled_from(["rc0", "rc7", ".dev5", "rc0.dev123", "a1+git.5", "b2"])


def text(release):
    return ".".join(map(str, release))


@seeded
@given(releases, final_suffixes | snapshot_suffixes, releases, releases)
def test_a_range_compares_release_numbers_whatever_the_suffix(release, suffix, low, high):
    assert (fit(text(release) + suffix, f">={text(low)},<{text(high)}") is Fit.YES) == (low <= release < high)


@seeded
@given(releases, final_suffixes, releases)
def test_a_final_release_is_on_exactly_one_side(release, suffix, bound):
    assert {fit(text(release) + suffix, f"{operator}{text(bound)}") for operator in ("<", ">=")} == {Fit.YES, Fit.NO}


@seeded
@given(releases.filter(any), snapshot_suffixes, releases)
def test_a_snapshot_is_in_doubt_only_just_below_its_own_number(release, suffix, bound):
    assert (fit(text(release) + suffix, f"<{text(bound)}") is Fit.UNSURE) == (release == bound)


@seeded
@given(st.text() | st.from_regex(r"v?[0-9.]{0,12}[a-z+!_-]{0,4}[0-9]{0,2}", fullmatch=True))
def test_a_broken_version_never_raises_and_is_never_trusted(version):
    if parse(version) is None:
        assert fit(version, ">=0.11") is Fit.UNSURE
        assert "no readable version" in untested("megatron-core", version)
    else:
        assert Fit.YES in (fit(version, ">=0.11"), fit(version, "<0.11"))


@pytest.mark.parametrize(("version", "word"), [("0.10.0", "older"), ("99.0.0rc0", "newer"), ("0.16.9", None)])
def test_untested_series(version, word):
    reason = untested("megatron-core", version)
    assert word in reason if word else reason is None


def test_a_bad_range_is_named():
    with pytest.raises(UsageError, match=r"'0\.16' is not a version range"):
        fit("0.16.0", "0.16")
