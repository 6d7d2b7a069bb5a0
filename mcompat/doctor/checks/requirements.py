"""What the installed packages require of each other, and which of those requirements mcompat makes harmless."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from mcompat.doctor import commands
from mcompat.doctor.checks.fit import ROPE_THETA
from mcompat.doctor.environment import BRIDGES, ENGINES, FRAMEWORKS, PACKAGES, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE, tested_releases

# These ship code that is compiled against one torch release.
_COMPILED = (*ENGINES, "torch-npu")
_HOLDERS = (CORE, *BRIDGES, *FRAMEWORKS, *_COMPILED)

# Older SGLang declares what its server needs under extras, and ms-swift does so for Megatron.
_EXTRAS = {"sglang": ("srt", "runtime-common"), "ms-swift": ("megatron",)}

# A holder's upper bound on a package, and the patch that removes the reason for it.
LIFTED_BY = {
    (CORE, "numpy"): "checkpoint-numpy-product",
    (MEGATRON_BRIDGE, "transformers"): ROPE_THETA[MEGATRON_BRIDGE],
}


class Bound(NamedTuple):
    holder: str
    package: str
    range: SpecifierSet
    lifted_by: str | None

    def allows(self, version: str) -> bool:
        return self.range.contains(version, prereleases=True)


def declared_bounds(environment: Environment, holder: str) -> Iterator[Bound]:
    own = environment.own_metadata(holder)
    for line in (own.requires if own else None) or ():
        name = canonicalize_name(re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0])
        # A bridge's bounds on the core are wrong where they exist; the tested pairs decide instead.
        if name not in PACKAGES or name == holder or (name == CORE and holder in (MEGATRON_BRIDGE, MBRIDGE)):
            continue
        try:
            requirement = Requirement(re.sub(r"(?<=\d)\+[\w.]+", "", line))  # torch==2.6.0+cpu means that release
        except InvalidRequirement:
            continue
        extras, marker = ("", *_EXTRAS.get(holder, ())), requirement.marker
        if requirement.specifier and (marker is None or any(marker.evaluate({"extra": extra}) for extra in extras)):
            patch = environment.active([LIFTED_BY.get((holder, name), "")])
            yield Bound(holder, name, requirement.specifier, patch[0] if patch else None)


def can_be_met(bounds: Sequence[Bound]) -> bool:
    """Ranges that overlap do so at one of the versions that they name, or just above one."""
    named = [parse(clause.version.removesuffix(".*")) for bound in bounds for clause in bound.range]
    candidates = [
        "0",
        *(text for v in named if v for text in (str(v), f"{v.base_version}.0.0.1", f"{v.major}.{v.minor}.99")),
    ]
    return any(all(bound.allows(candidate) for bound in bounds) for candidate in candidates)


def _install(package: str, bounds: Sequence[Bound]) -> str:
    tested = [release for release in tested_releases(package) if all(bound.allows(release) for bound in bounds)]
    clauses = sorted({str(clause) for bound in bounds for clause in bound.range})
    return commands.install(package, f"=={tested[-1]}" if tested else ",".join(clauses))


def _judge(environment: Environment, package: str, version: str, bounds: Sequence[Bound]) -> Iterator[Finding]:
    binding = [bound for bound in bounds if not bound.lifted_by]
    evidence = [
        f"{environment.label(bound.holder)} requires {package}{bound.range}"
        + (f", which the patch {bound.lifted_by} makes unnecessary" if bound.lifted_by else "")
        for bound in bounds
    ]
    for bound in bounds:
        if bound.allows(version):
            continue
        subject = f"{bound.holder}: {package}"
        summary = f"{environment.label(bound.holder)} requires {package}{bound.range}, and {version} is installed."
        if bound.lifted_by:
            remedy = f"Keep mcompat on in every worker, and install {bound.holder} with --no-deps."
            summary += " mcompat makes that harmless."
            explain = commands.mcompat("patches", bound.lifted_by)
            yield Finding("requirement-harmless", "note", subject, summary, evidence, remedy, explain)
            continue
        fatal = package == "torch" and bound.holder in _COMPILED and not _same_series(bound, version)
        summary += " Its compiled code loads only with that torch." if fatal else " mcompat does not change that."
        if can_be_met(binding):
            remedy = f"Install a {package} that meets these requirements, or another release of {bound.holder}."
            id_, command = "requirement-unmet", _install(package, binding)
        else:
            remedy = (
                f"No {package} meets all of these. Change the release of one package that requires it, or give "
                f"{bound.holder} an environment of its own. This dry run looks for releases that agree."
            )
            holders = dict.fromkeys(each.holder for each in binding if each.holder not in commands.NOT_ON_PYPI)
            id_, command = "requirements-conflict", commands.pip("install", "--dry-run", "--upgrade", *holders)
        yield Finding(id_, "error" if fatal else "warning", subject, summary, evidence, remedy, command)


def _same_series(bound: Bound, version: str) -> bool:
    """torch keeps its binary interface between patch releases."""
    wanted = SpecifierSet(f"=={'.'.join(version.split('.')[:2])}.*")
    return can_be_met([bound, bound._replace(range=wanted)])


def declared_requirements(environment: Environment) -> Iterator[Finding]:
    bounds = list(dict.fromkeys(bound for holder in _HOLDERS for bound in declared_bounds(environment, holder)))
    for package in dict.fromkeys(bound.package for bound in bounds):
        if version := parse(environment.version(package)):
            # By release number, so that a container's torch 2.8.0a0+34c6371 counts as 2.8.0.
            yield from _judge(environment, package, version.base_version, [b for b in bounds if b.package == package])


def declared_python(environment: Environment) -> Iterator[Finding]:
    for holder in _HOLDERS[1:]:  # the core's is judged with or without metadata, by `fit.python_version`
        own = environment.own_metadata(holder)
        for range_ in (own.metadata.get_all("Requires-Python") if own else None) or ():
            if not SpecifierSet(range_).contains(platform.python_version().rstrip("+"), prereleases=True):
                yield Finding(
                    "requirement-unmet",
                    "warning",
                    f"{holder}: python",
                    f"{environment.label(holder)} requires Python {range_}, and this is {platform.python_version()}.",
                    [f"Requires-Python: {range_}"],
                    "Make an environment with such a Python, or install a release for this one.",
                    None if holder in commands.NOT_ON_PYPI else commands.reinstall(holder, None),
                )
