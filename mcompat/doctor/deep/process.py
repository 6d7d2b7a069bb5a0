"""Run one task of `child` in a new interpreter that has this one's sys.path, and outlive whatever it does."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mcompat.doctor.records import Outcome

_START = (
    "import sys; folder, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from mcompat.doctor.deep.child import main; main(folder)"
)
_LINES_SHOWN = 6
_TAIL_BYTES = 16384
_SECONDS_TO_DUMP = 2


class Result(NamedTuple):
    outcome: Outcome
    detail: str
    evidence: list[str]
    values: dict[str, Any]
    seconds: float


def _last_output(file: Path) -> list[str]:
    with file.open("rb") as stream:
        start = stream.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        # A line that was cut could hold half of a credential, which would not be recognised.
        lines = stream.read().decode(errors="replace").splitlines()[1 if start else 0 :]
    return [f"output: {line}" for line in lines if line.strip()][-_LINES_SHOWN:]


def _stack(file: Path) -> list[str]:
    """Where the main thread was; faulthandler prints it last."""
    text = file.read_text(errors="replace").rpartition("(most recent call first):")[2] if file.exists() else ""
    frames = [line.strip() for line in text.splitlines() if line.startswith("  File")]
    foreign = [frame for frame in frames if not any(own in frame for own in ("importlib", "deep/child.py", "<string>"))]
    return foreign[:_LINES_SHOWN]


def _finishes(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_DUMP)
        return False
    finally:
        # Also on Ctrl-C, and after success: an import may have started a compiler or a server.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be killed
            process.wait(_SECONDS_TO_DUMP)
    return True


def run(task: str, arguments: Mapping[str, Any], env: Mapping[str, str], limit: float) -> Result:
    with tempfile.TemporaryDirectory(prefix="mcompat-doctor-", ignore_cleanup_errors=True) as name:
        folder, started = Path(name), time.monotonic()
        (folder / "job.json").write_text(json.dumps([task, arguments]))
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, name, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **env},
                start_new_session=True,
            )
        in_time = _finishes(process, limit)
        seconds = round(time.monotonic() - started, 1)
        if in_time and process.returncode == 0 and (folder / "result.json").exists():
            values = json.loads((folder / "result.json").read_text())
            if "error" not in values:
                return Result("ok", "", [], values, seconds)
            error = values["error"]
            exited = error[0].startswith("SystemExit")  # the reason was printed, not raised
            return Result(
                "failed", error[0], error + (_last_output(folder / "output") if exited else []), values, seconds
            )
        evidence = _stack(folder / "stack") + _last_output(folder / "output")
        if not in_time:
            return Result("timed-out", f"no answer in {limit:g} s", evidence, {}, seconds)
        code = process.returncode
        ending = f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Result("crashed", ending, [ending, *evidence], {}, seconds)
