"""One rank of the selftest: `python -m mcompat.selftest.rank SETTINGS`. Appends its events to a file as JSON lines."""

from __future__ import annotations

import datetime
import functools
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from mcompat.selftest.layout import Layout
from mcompat.selftest.model.request import Request

Emit = Callable[..., None]
Stages = Mapping[str, Callable[[], dict[str, Any]]]

_PATIENCE = datetime.timedelta(minutes=5)
_PATIENCE_WITH_A_MODEL = datetime.timedelta(hours=6)  # one rank runs transformers, on the CPU
_PATIENCE_AFTER_FAILURE = datetime.timedelta(seconds=20)


def events_path(folder: Path, rank: int) -> Path:
    return folder / f"events-{rank}.jsonl"


def _choose_device(asked: str, ranks: int) -> tuple[str, str]:
    """The device, and how to describe it."""
    import torch

    if asked == "cpu":
        return "cpu", "CPU, as asked"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count >= ranks:
        return "cuda", torch.cuda.get_device_name(0)
    shortage = f"{ranks} ranks need {ranks} GPUs and there is {count}" if count else "no GPU found"
    if asked == "cuda":
        raise SystemExit(f"--device cuda: {shortage}")
    return "cpu", f"CPU ({shortage})"


def run_stages(layout: Layout, folder: Path, emit: Emit, store: Any = None, asked_layers: str = "auto") -> None:
    from mcompat.selftest import layers, requirements
    from mcompat.selftest.stages import STAGES, Run

    run = Run(layout, folder, functools.partial(_progress, emit))
    chosen, left_out = layers.choose(asked_layers), requirements.left_out()
    stages = {name: functools.partial(stage, run) for name, stage in STAGES.items() if name not in left_out}
    emit(event="plan", stages=list(stages), layers=chosen, left_out=left_out)
    _run(stages, layout, emit, store)


def run_round_trip(request: Request, layout: Layout, folder: Path, emit: Emit, store: Any = None) -> None:
    from mcompat.selftest.model.stages import RoundTrip

    trip = RoundTrip(request, layout, folder, functools.partial(_progress, emit))
    emit(event="plan", stages=list(trip.stages), layers=None, left_out={})
    _run(trip.stages, layout, emit, store, trip.ESSENTIAL)


def _progress(emit: Emit, done: int, total: int) -> None:
    if done * 100 // total != (done - 1) * 100 // total:
        emit(event="progress", done=done, total=total)


def _run(stages: Stages, layout: Layout, emit: Emit, store: Any, essential: Container[str] = ()) -> None:
    patience = _PATIENCE_WITH_A_MODEL if essential else _PATIENCE
    for name, stage in stages.items():
        began = time.perf_counter()
        try:
            metrics, error = stage(), None
        except Exception as exception:
            traceback.print_exc()
            metrics, error = {}, f"{type(exception).__name__}: {exception}".strip()
        emit(event="stage", name=name, error=error, metrics=metrics, seconds=time.perf_counter() - began)
        if store is not None:
            # If only some ranks failed, the others are stuck in a collective and this ends the run.
            store.set(f"{name}/{os.environ['RANK']}", "")
            waiting = [f"{name}/{rank}" for rank in range(layout.ranks)]
            store.wait(waiting, _PATIENCE_AFTER_FAILURE if error else patience)
        if error and name in essential:
            return


def _append(path: Path, **event: Any) -> None:
    with path.open("a") as file:
        file.write(json.dumps(event) + "\n")


def main(settings: dict[str, Any]) -> None:
    import torch

    layout, folder, rank = Layout(*settings["layout"]), Path(settings["folder"]), int(os.environ["RANK"])
    emit = functools.partial(_append, events_path(folder, rank))
    device, description = _choose_device(settings["device"], layout.ranks)
    os.environ["MCOMPAT_DEVICE"] = device
    emit(event="device", device=device, description=description)
    importlib.import_module("mcompat.auto")

    torch.cuda.set_device(rank)
    store = torch.distributed.FileStore(str(folder / "store"), layout.ranks)
    patience = _PATIENCE_WITH_A_MODEL if settings.get("model") else _PATIENCE
    torch.distributed.init_process_group("nccl", store=store, rank=rank, world_size=layout.ranks, timeout=patience)
    if settings.get("model"):
        run_round_trip(Request(*settings["model"]), layout, folder, emit, store)
    else:
        run_stages(layout, folder, emit, store, settings["layers"])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
