"""Which patches the user wants, from the environment and from calls to `apply`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mcompat._settings import ALL, NUMERICS, read_all
from mcompat.engine.patch import Patch
from mcompat.errors import UsageError
from mcompat.versions.ranges import fit
from mcompat.versions.table import CORE

CPU_DEVICE = "cpu-device"
TORCH_BACKEND = "torch-backend"
_SWITCHES = {CPU_DEVICE: "MCOMPAT_DEVICE=cpu", TORCH_BACKEND: "MCOMPAT_BACKEND=torch"}


def parse_ids(given: Iterable[str] | str, patches: Sequence[Patch], source: str, *extra: str) -> frozenset[str]:
    """Patch ids from a list or a comma-separated string. Spaces and letter case do not matter."""
    items = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{source} takes patch ids as strings, not {given!r}")
    ids = frozenset(",".join(items).lower().replace(",", " ").split())
    known = [*(id_ for patch in patches for id_ in (patch.id, *patch.formerly)), *extra]
    if unknown := sorted(ids.difference(known)):
        from difflib import get_close_matches

        named = [f"{id_!r} (did you mean {get_close_matches(id_, known, 1, 0)[0]!r}?)" for id_ in unknown]
        raise UsageError(f"unknown patch id in {source}: {', '.join(named)}. `mcompat patches` lists the ids.")
    return frozenset({*ids.intersection(extra), *(p.id for p in patches if not ids.isdisjoint((p.id, *p.formerly)))})


def leads_to_numerics(patch: Patch) -> bool:
    """An alignment that would change the target release itself leads away from it."""
    return patch.kind == "alignment" and not fit(f"{NUMERICS}.0", patch.when.get(CORE, ""))


@dataclass(frozen=True)
class Selection:
    defaults: bool = False
    named: frozenset[str] = frozenset()
    skipped: frozenset[str] = frozenset()
    strict: bool | None = None
    env_enabled: frozenset[str] = frozenset()
    env_disabled: frozenset[str] = frozenset()
    env_strict: bool = False
    env_cpu: bool = False
    numerics: bool | None = None  # every alignment; None leaves it to the environment
    env_numerics: bool = False
    alignments: frozenset[str] = frozenset()

    def with_environment(self, environ: Mapping[str, str], patches: Sequence[Patch]) -> Selection:
        """Checks every variable, so that a wrong one stops the start and not some later call."""
        settings = read_all(environ)
        backend = {TORCH_BACKEND} if settings["MCOMPAT_BACKEND"] else set()
        return replace(
            self,
            env_enabled=parse_ids(settings["MCOMPAT_ENABLE"], patches, "MCOMPAT_ENABLE") | backend,
            env_disabled=parse_ids(settings["MCOMPAT_DISABLE"], patches, "MCOMPAT_DISABLE", ALL),
            env_strict=settings["MCOMPAT_STRICT"],
            env_cpu=settings["MCOMPAT_DEVICE"] == "cpu",
            env_numerics=settings["MCOMPAT_NUMERICS"] is not None,
            alignments=frozenset(patch.id for patch in patches if leads_to_numerics(patch)),
        )

    def with_request(
        self, only: frozenset[str] | None, skip: frozenset[str], strict: bool | None, keep_skipped: bool = False
    ) -> Selection:
        """Add one call's wishes. A call without `only` starts the skip list afresh, unless told to keep it."""
        still_skipped = self.skipped - (only or frozenset()) if only is not None or keep_skipped else frozenset()
        return replace(
            self,
            defaults=self.defaults or only is None,
            named=self.named | (only or frozenset()),
            skipped=still_skipped | skip,
            strict=self.strict if strict is None else strict,
        )

    def aligns(self) -> bool:
        return self.env_numerics if self.numerics is None else self.numerics

    def asked_by_name(self, id_: str) -> bool:
        if id_ in self.alignments and self.aligns() and (self.defaults or self.named):
            return True
        return id_ in self.named or (self.defaults and id_ in self.env_enabled) or (id_ == CPU_DEVICE and self.env_cpu)

    def must_succeed(self, id_: str) -> bool:
        return self.asked_by_name(id_) or (self.env_strict if self.strict is None else self.strict)

    def why_off(self, patch: Patch) -> str | None:
        # `all` spares the device: it is where the program runs, not a fix to it.
        if patch.id in self.env_disabled or (ALL in self.env_disabled and patch.id != CPU_DEVICE):
            return "turned off by MCOMPAT_DISABLE"
        if patch.id in self.skipped:
            return "turned off by apply(skip=...)"
        if self.asked_by_name(patch.id):
            return None
        if patch.id == TORCH_BACKEND and self.defaults and self.asked_by_name(CPU_DEVICE):
            return None
        if leads_to_numerics(patch):
            return f"opt-in: set MCOMPAT_NUMERICS={NUMERICS} or MCOMPAT_ENABLE={patch.id}"
        if patch.opt_in:
            return "opt-in: set " + _SWITCHES.get(patch.id, f"MCOMPAT_ENABLE={patch.id}")
        if not self.defaults:
            return "not named in apply(only=...)" if self.named else "not turned on: import mcompat.auto"
        return None
