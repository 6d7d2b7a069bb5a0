"""Which children `--deep` runs, and what their results mean."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

from mcompat.doctor import commands
from mcompat.doctor.checks.ascend import ADAPTOR, uses_mindspeed
from mcompat.doctor.deep import process
from mcompat.doctor.deep.live import patch_findings
from mcompat.doctor.environment import BRIDGES, MCORE_BRIDGE, TRANSFORMER_ENGINE, Environment
from mcompat.doctor.records import Finding, Report, Step
from mcompat.engine.status import PatchStatus
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE

# The modules that load each package's compiled code. Megatron and the frameworks hide errors in these.
_LIBRARIES = {
    "torch-npu": ["torch_npu"],
    TRANSFORMER_ENGINE: ["transformer_engine.pytorch"],
    "apex": ["apex.optimizers", "apex.normalization"],
    "flash-attn": ["flash_attn"],
    "triton": ["triton.language"],
    "vllm": ["vllm"],
    "sglang": ["sglang"],
}
_CORE = ["megatron.core", "megatron.core.models.gpt.gpt_layer_specs", "megatron.core.optimizer"]
_CLIENTS = {
    MEGATRON_BRIDGE: "megatron.bridge",
    MBRIDGE: "mbridge",
    MCORE_BRIDGE: "mcore_bridge.model",
    "verl": "verl.workers.engine.megatron",
    "slime": "slime.backends.megatron_utils.actor",
    "ms-swift": "swift.megatron",
    "mcore-adapter": "mcore_adapter",
}
_VERBS = {"failed": "fails", "crashed": "crashes the interpreter", "timed-out": "hangs"}


class Examination:
    """Adds steps and findings to a report, and replaces its planned patch states with real ones."""

    def __init__(self, environment: Environment, report: Report, limit: float, announce: Callable[[str], None]) -> None:
        self.environment, self.report, self.limit, self.announce = environment, report, limit, announce
        self.adaptor = ["torch", ADAPTOR] if uses_mindspeed(environment) else []
        self.reported: set[tuple[str, str]] = set()

    def installed_stack(self) -> None:
        torch = self._import("torch", ["torch"], "look_for_gpu") if self.environment.has("torch") else None
        if torch is not None:
            self._libraries()
        core = self._patched(CORE, _CORE, "megatron.core") if torch is not None and self.environment.has(CORE) else None
        if torch is not None and core is not None:
            self._clients()
            self._save_and_resume(torch["gpu"])
        else:
            self.report.steps.append(Step("save and resume", "skipped", "needs torch and megatron.core"))

    def _libraries(self) -> None:
        for name, modules in _LIBRARIES.items():
            if self.environment.has(name):
                compiled = ["amp_C"] if name == "apex" and not self.environment.has("torch-npu") else []
                self._import(name, ["torch", *modules, *compiled], "load", modules=["torch", *modules, *compiled])

    def _clients(self) -> None:
        for name, module in _CLIENTS.items():
            if name == "verl" and self.environment.source(name, "workers/megatron_workers.py"):
                module = "verl.workers.megatron_workers"
            if name == "ms-swift" and "git_clone" in self.environment.source(name, "megatron/init.py"):
                self.report.steps.append(
                    Step(f"import {name}", "skipped", "this release clones and installs on import")
                )
            elif self.environment.has(name):
                self._patched(name, [module], module.removesuffix(".model") if name in BRIDGES else None)

    def _patched(self, name: str, modules: list[str], package: str | None) -> dict[str, Any] | None:
        """Import `modules` with the patches on, then the modules of `package` that patches are waiting for."""
        waiting = (action.module for decision in self.environment.decisions.values() for action in decision.actions)
        targets = [module for module in dict.fromkeys(waiting) if package and f"{module}.".startswith(f"{package}.")]
        modules = [*self.adaptor, *modules]
        values = self._import(name, ["mcompat.auto", *modules], "load_patched", modules=modules, targets=targets)
        if values is not None:
            self._take_statuses(values, name)
        return values

    def own_modules(self, modules: list[str]) -> None:
        name = ", ".join(modules)
        values = self._import(name, modules, "load_as_a_job", modules=modules)
        if values is None:
            return
        if any(status["reason"].startswith("not turned on") for status in values["patches"]):
            self.report.findings.append(
                Finding(
                    "patches-not-on",
                    "warning",
                    name,
                    f"Importing {name} does not turn the patches on.",
                    [
                        "megatron.core was imported unpatched"
                        if values["megatron"]
                        else "nor does it import megatron.core"
                    ],
                    "Put `import mcompat.auto` at its top, outside any `__main__` guard, or switch every process on.",
                    "export MCOMPAT_AUTO=1",
                )
            )
        else:
            self._take_statuses(values, name)

    def _take_statuses(self, values: dict[str, Any], importing: str) -> None:
        seen = [PatchStatus(**status) for status in values["patches"]]
        for finding in patch_findings(seen, importing):
            if (finding.id, finding.subject) not in self.reported:
                self.reported.add((finding.id, finding.subject))
                self.report.findings.append(finding)
        known = {status.id: status for status in self.report.patches}
        self.report.patches = [max(status, known.get(status.id, status), key=_news) for status in seen]

    def _save_and_resume(self, gpu: str | None) -> None:
        asked = self.environment.settings[0].env_cpu
        if self.adaptor and not asked:
            self.report.steps.append(Step("save and resume", "skipped", "not available on Ascend"))
            return
        if gpu and not asked:
            device, where = "cuda", f"on {gpu}"
        else:
            device, where = "cpu", "on the CPU with MCOMPAT_DEVICE=cpu" + ("" if asked else ", as there is no GPU")
        env = {"MCOMPAT_DEVICE": device}
        with tempfile.TemporaryDirectory(prefix="mcompat-doctor-", ignore_cleanup_errors=True) as folder:
            for stage in ("save", "resume"):
                self.announce(stage)
                result = process.run("checkpoint", {"stage": stage, "folder": folder}, env, self.limit)
                detail = where if result.outcome == "ok" else f"{where}: {result.detail}"
                self.report.steps.append(Step(stage, result.outcome, detail, result.seconds))
                if result.outcome != "ok":
                    remedy = "Check that no patch is turned off and that TMPDIR has room. The selftest shows more."
                    command = commands.mcompat("selftest", "--verbose", "--device", device)
                    self._fail("checkpoint", stage, f"A tiny model's {stage}", result, remedy, command)
                    return

    def _import(self, name: str, shown: list[str], task: str, **arguments: Any) -> dict[str, Any] | None:
        """Returns what the child found, or None if it failed. `shown` are the imports that repeat the failure."""
        self.announce(f"import {name}")
        result = process.run(task, arguments, {}, self.limit)
        self.report.steps.append(Step(f"import {name}", result.outcome, result.detail, result.seconds))
        if result.outcome == "ok":
            return result.values
        missing = result.values.get("missing")
        remedy = (
            f"Install the package that provides {missing}, or the release of it that has that module. "
            if missing
            else ""
        )
        remedy += "This command repeats the import with its full output."
        command = commands.python("-X", "faulthandler", "-c", f"import {', '.join(shown)}")
        self._fail("import", name, f"Importing {name}", result, remedy, command)
        return None

    def _fail(self, kind: str, subject: str, what: str, result: process.Result, remedy: str, command: str) -> None:
        evidence = result.evidence
        if result.outcome == "timed-out":
            evidence = [result.detail, *evidence]
            remedy = f"If the machine is only slow, raise --timeout. {remedy}"
        summary = f"{what} {_VERBS[result.outcome]}."
        self.report.findings.append(
            Finding(f"{kind}-{result.outcome}", "error", subject, summary, evidence, remedy, command)
        )


def _news(status: PatchStatus) -> tuple[int, bool]:
    """Each child sees only the patches whose modules it imported; the report keeps the most telling state."""
    return {"not-needed": 1, "applied": 2, "replaced": 3, "failed": 4}.get(status.state, 0), status.late
