"""The program of one child process. It writes what happened to a file, so that stray output cannot corrupt it."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from typing import Any

_FRAMES_SHOWN = 4


def load(modules: list[str]) -> dict[str, Any]:
    for name in modules:
        importlib.import_module(name)
    return {}


def look_for_gpu() -> dict[str, Any]:
    import torch

    return {"gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def _statuses() -> dict[str, Any]:
    import mcompat

    return {"patches": [vars(status) for status in mcompat.status()]}


def load_as_a_job(modules: list[str]) -> dict[str, Any]:
    """Import `modules` and nothing before them, so that the patches are in the state that a job would have."""
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    load(modules)
    return {**_statuses(), "megatron": "megatron.core" in sys.modules}


def load_patched(modules: list[str], targets: list[str]) -> dict[str, Any]:
    """Also import the patches' `targets`, so that their probes run."""
    load(["mcompat.auto", *modules])
    for name in targets:
        with contextlib.suppress(Exception):  # an optional module; its patch stays pending
            importlib.import_module(name)
    return _statuses()


def checkpoint(stage: str, folder: str) -> dict[str, Any]:
    load(["mcompat.auto"])
    from mcompat.doctor.deep import resume

    resume.run(stage, folder)
    return {}


def _explain(error: BaseException) -> list[str]:
    """The error and those behind it, root cause first, each with the last lines that led to it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.insert(0, link)
        link = link.__cause__ or link.__context__  # even after `from None`, which is how causes get hidden
    lines: list[str] = []
    for link in chain:
        message = traceback.format_exception_only(link)
        lines += (("then " if lines else "") + "".join(message)).splitlines()
        frames = [
            f
            for f in traceback.extract_tb(link.__traceback__)
            if "importlib" not in f.filename and f.filename != __file__
        ]
        lines += [f"  at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[: -_FRAMES_SHOWN - 1 : -1]]
    return lines


def main(folder: str) -> None:
    with open(f"{folder}/job.json") as file:
        task, arguments = json.load(file)
    stack = os.open(f"{folder}/stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGTERM, stack, chain=True)  # the parent sends it at the time limit
    try:
        result = globals()[task](**arguments)
    except BaseException as error:  # an import may call sys.exit
        result = {"error": _explain(error), "missing": error.name if isinstance(error, ModuleNotFoundError) else None}
    with open(f"{folder}/result.json", "w") as file:
        json.dump(result, file)
    os._exit(0)  # a thread that an import left running must not look like a hang
