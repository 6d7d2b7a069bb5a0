"""The selftest on many releases with one import of torch: `python -m tests.releases.selftest FOLDER ...`.

Each folder holds one megatron-core, and the interpreter none. Prints one line of JSON for each.
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import tests.conftest  # noqa: F401  (sets the environment, before torch loads)
from mcompat.selftest.layout import Layout
from mcompat.selftest.rank import run_stages
from mcompat.versions import installed
from mcompat.versions.table import CORE
from tests.support.processes import fresh


def report(folder):
    """The fields of `mcompat selftest --json` that matrix/agreement.py reads."""
    sys.path.append(folder)
    os.environ.update(MCOMPAT_DEVICE="cpu", MCOMPAT_STRICT="1")
    importlib.import_module("mcompat.auto")
    events, began = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        run_stages(Layout(), Path(scratch), lambda **event: events.append(event))
    stages = [{**e, "status": "failed" if e["error"] else "passed"} for e in events if e["event"] == "stage"]
    return {
        "ok": not any(stage["error"] for stage in stages),
        "versions": {CORE: installed().version},
        "device_description": "CPU",
        "seconds": time.perf_counter() - began,
        "stages": stages,
    }


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        with contextlib.redirect_stdout(None):
            result = fresh(report, folder, distributed=True)
        print(json.dumps(result), flush=True)
