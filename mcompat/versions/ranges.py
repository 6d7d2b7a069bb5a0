"""Compare versions by release number, so that `0.16.0rc0` and `0.16.0+abc` both count as 0.16.0."""

from __future__ import annotations

import enum
import functools
import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from mcompat.errors import UsageError
from mcompat.versions.locate import installed
from mcompat.versions.table import CORE, tested_releases

_LEADING_NUMBERS = re.compile(r"\s*v?([0-9]{1,9}(?:\.[0-9]{1,9})+)")
_LAST = 999_999


class Fit(enum.IntEnum):
    """How a version relates to a range. Ordered, so that the weakest of several fits is their `min`."""

    NO = 0
    UNSURE = 1  # only a look at the real code can tell
    UNTESTED = 2  # in range, on a release outside the tested series; only the plan says this
    YES = 3


def parse(version: str | None) -> Version | None:
    """A version, or its leading numbers if a vendor's suffix makes it invalid, or None."""
    try:
        return Version(version or "")
    except InvalidVersion:
        numbers = _LEADING_NUMBERS.match(version or "")
        return Version(numbers[1]) if numbers else None


@functools.cache
def _specifier(range_: str) -> SpecifierSet:
    try:
        return SpecifierSet(range_)
    except InvalidSpecifier:
        raise UsageError(f"{range_!r} is not a version range; write it like '>=0.13,<0.16'") from None


def _contains(range_: str, release: tuple[int, ...]) -> bool:
    return _specifier(range_).contains(".".join(map(str, release)))


def _release_before(release: tuple[int, ...]) -> tuple[int, ...]:
    numbers = list(release)
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return (*numbers[:-1], numbers[-1] - 1, _LAST) if numbers else release


@functools.cache
def fit(version: str | None, range_: str) -> Fit:
    """Whether `version` is in `range_`. A snapshot may still hold the code of the release before it."""
    if not _specifier(range_):
        return Fit.YES
    parsed = parse(version)
    if parsed is None:
        return Fit.UNSURE
    if _contains(range_, parsed.release):
        return Fit.YES
    if parsed.is_prerelease and _contains(range_, _release_before(parsed.release)):
        return Fit.UNSURE
    return Fit.NO


@functools.cache
def untested(package: str, version: str | None) -> str | None:
    """Why a tracked package's version lies outside the tested series, or None if it is inside."""
    tested = tested_releases(package)
    if not tested:
        return None
    parsed = parse(version)
    if parsed is None:
        return f"{package} has no readable version" + (f" ({version!r})" if version else "")
    if parsed.release[:2] > Version(tested[-1]).release[:2]:
        return f"{package} {version} is newer than the newest tested release, {tested[-1]}"
    if parsed.release[:2] < Version(tested[0]).release[:2]:
        return f"{package} {version} is older than the oldest tested release, {tested[0]}"
    return None


def matches(range_: str, package: str = CORE) -> bool:
    """Whether the release number of the installed `package` is in a range such as ">=0.13,<0.16".

    False if the package is absent. Raises `UsageError` if its version cannot be read.
    """
    _specifier(range_)
    found = installed(package)
    if found is None:
        return False
    if range_ and parse(found.version) is None:
        raise UsageError(f"cannot compare with {range_!r}: {package} at {found.path} has no readable version")
    return fit(found.version, range_) is Fit.YES
