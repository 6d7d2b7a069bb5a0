"""Start the selftest's ranks and gather their events into one report."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcompat.errors import UsageError
from mcompat.selftest.layout import Layout
from mcompat.selftest.model.request import Request
from mcompat.selftest.rank import events_path
from mcompat.versions.locate import installed
from mcompat.versions.table import CORE

_LOG_TAIL = 15


@dataclass
class StageResult:
    name: str
    status: str = "not-run"  # or "passed" or "failed"
    error: str | None = None
    seconds: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class Report:
    versions: dict[str, str | None]
    layout: dict[str, int]
    patches: bool
    ok: bool = False
    device: str | None = None
    device_description: str | None = None
    seconds: float = 0.0
    error: str | None = None  # why the run ended early
    stages: list[StageResult] = field(default_factory=list)
    layers: str | None = None  # "local" or "te"
    left_out: dict[str, str] = field(default_factory=dict)  # why each stage that cannot run here does not


# Gets the report so far, and the running stage's progress from 0 to 1.
Watcher = Callable[[Report, float], None]


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("torch", CORE):
        found = installed(package)
        if found is None:
            raise UsageError(f"{package} is not installed; the selftest runs the real library")
        versions[package] = found.version
    return versions


@contextlib.contextmanager
def _ranks(layout: Layout, folder: Path, patches: bool, **settings: Any) -> Iterator[list[subprocess.Popen[bytes]]]:
    command = [sys.executable, "-m", "mcompat.selftest.rank"]
    command.append(json.dumps({"layout": layout, "folder": str(folder), **settings}))
    env = {"OMP_NUM_THREADS": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1", **os.environ}
    env["NVIDIA_TF32_OVERRIDE"] = "0"  # TransformerEngine would round fp32 products beyond the tolerance
    if sys.platform == "linux":
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Each rank turns the patches on itself, once it has chosen the device.
    env.pop("MCOMPAT_AUTO", None)
    if not patches:
        env["MCOMPAT_DISABLE"] = "all"
    processes = []
    try:
        for rank in range(layout.ranks):
            with (folder / f"log-{rank}").open("wb") as log:
                env.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(layout.ranks))
                processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True))
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # checkpoint writers too
            process.wait()


def _events(folder: Path, rank: int) -> list[dict[str, Any]]:
    path = events_path(folder, rank)
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in complete_lines]


def _merge(report: Report, by_rank: list[list[dict[str, Any]]]) -> float:
    """Update the report. A stage has passed once it has on every rank. Returns the running stage's progress."""
    progress = 0.0
    for event in by_rank[0]:
        if event["event"] == "device":
            report.device, report.device_description = event["device"], event["description"]
        elif event["event"] == "plan":
            report.stages = [StageResult(name) for name in event["stages"]]
            report.layers, report.left_out = event["layers"], event["left_out"]
        progress = event["done"] / event["total"] if event["event"] == "progress" else 0.0
    for stage in report.stages:
        results = [event for events in by_rank for event in events if event.get("name") == stage.name]
        stage.error = next((result["error"] for result in results if result["error"]), None)
        if stage.error or len(results) == len(by_rank):
            stage.status = "failed" if stage.error else "passed"
            stage.seconds, stage.metrics = results[0]["seconds"], results[0]["metrics"]
    return progress


def run(
    layout: Layout, device: str, patches: bool, watch: Watcher, layers: str = "auto", model: Request | None = None
) -> tuple[Report, str]:
    """The report, and everything that the ranks printed."""
    report, began = Report(_versions(), layout._asdict(), patches), time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="mcompat-selftest-") as name:
        folder = Path(name)
        with _ranks(layout, folder, patches, device=device, layers=layers, model=model) as processes:
            codes: list[int | None] = [None]
            while None in codes and not any(codes):
                time.sleep(0.1)
                codes = [process.poll() for process in processes]
                watch(report, _merge(report, [_events(folder, rank) for rank in range(layout.ranks)]))
        logs = [(folder / f"log-{rank}").read_text(errors="replace") for rank in range(layout.ranks)]
    for rank, code in enumerate(codes):
        if code and not report.error:
            report.error = "\n".join([f"rank {rank} exited with {code}:", *logs[rank].splitlines()[-_LOG_TAIL:]])
    report.ok = not report.error and bool(report.stages) and all(stage.status == "passed" for stage in report.stages)
    report.seconds = time.perf_counter() - began
    return report, "".join(logs)
