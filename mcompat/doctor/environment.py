"""What the checks know about this interpreter. Each fact is read once, and nothing is imported to get it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from mcompat.doctor import origins
from mcompat.doctor.job import Described
from mcompat.doctor.records import Package
from mcompat.engine.plan import Decision, decide, plan
from mcompat.engine.selection import Selection
from mcompat.errors import UsageError
from mcompat.versions.locate import installed
from mcompat.versions.ranges import Fit, fit
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE

TRANSFORMER_ENGINE = "transformer-engine"
MCORE_BRIDGE = "mcore-bridge"

BRIDGES = (MEGATRON_BRIDGE, MBRIDGE, MCORE_BRIDGE)
BACKENDS = (TRANSFORMER_ENGINE, "apex", "flash-attn", "triton")
ASCEND = ("torch-npu", "mindspeed")
ENGINES = ("vllm", "sglang")
FRAMEWORKS = ("verl", "slime", "ms-swift", "mcore-adapter", "llamafactory")
PACKAGES = (CORE, *BRIDGES, "torch", "numpy", "transformers", *BACKENDS, *ASCEND, *ENGINES, *FRAMEWORKS)


class Environment:
    def __init__(self, thorough: bool = False, job: Described | None = None) -> None:
        self.job = job
        self.thorough = thorough
        self.installed = functools.cache(installed)
        self.distributions = functools.cache(self._distributions)
        self.package = functools.cache(self._package)

    @staticmethod
    def _distributions(name: str) -> list[metadata.Distribution]:
        """Every copy of a package's metadata, in the order in which pip and `importlib.metadata` meet them."""
        found = (each for each in metadata.distributions(name=name) if each.metadata.get_all("Version"))
        return list({(origins.home(each), each.version): each for each in found}.values())

    def own_metadata(self, name: str) -> metadata.Distribution | None:
        """The metadata of the copy that would be imported."""
        found = self.installed(name)
        own = [each for each in self.distributions(name) if found and origins.describes(each, found)]
        return next((each for each in own if found and each.version == found.version), own[0] if own else None)

    def _package(self, name: str) -> Package | None:
        found = self.installed(name)
        return origins.describe(found, self.own_metadata(name)) if found else None

    def version(self, name: str) -> str | None:
        found = self.installed(name)
        return found.version if found else None

    def label(self, name: str) -> str:
        return f"{name} {self.version(name) or '(version unknown)'}"

    def has(self, name: str, range_: str = "") -> bool:
        return self.installed(name) is not None and fit(self.version(name), range_) is Fit.YES

    def source(self, name: str, file: str) -> str:
        """The text of one of a package's files, or nothing if there is no such file."""
        found = self.installed(name)
        path = Path(found.path, file) if found else None
        return path.read_text("utf-8", "replace") if path and path.is_file() else ""

    @functools.cached_property
    def settings(self) -> tuple[Selection, UsageError | None]:
        """What `import mcompat.auto` would select; the defaults, and the error, if a variable is wrong."""
        from mcompat.patches.manifest import PATCHES

        try:
            return Selection(defaults=True).with_environment(os.environ, PATCHES), None
        except UsageError as error:
            return Selection(defaults=True), error

    @functools.cached_property
    def decisions(self) -> dict[str, Decision]:
        from mcompat.patches.manifest import PATCHES

        return {decision.status.id: decision for decision in plan(PATCHES, self.settings[0], self.installed)}

    def turned_off(self, id_: str) -> bool:
        """Whether only a setting keeps this patch from being tried here."""
        from mcompat.patches.manifest import PATCHES

        by_default = (decide(patch, Selection(defaults=True), self.installed) for patch in PATCHES if patch.id == id_)
        return not self.active([id_]) and any(decision.actions for decision in by_default)

    def active(self, patches: Iterable[str]) -> list[str]:
        """Those of `patches` that `import mcompat.auto` would try here."""
        return [id_ for id_ in patches if id_ in self.decisions and self.decisions[id_].actions]
