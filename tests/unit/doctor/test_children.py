"""Child processes that fail, crash or hang."""

import json
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def examine(cli):
    def call(source, *options):
        Path("worker.py").write_text(source)
        report = json.loads(cli("doctor", "--json", "--import", "worker", *options)[1])
        findings = [finding for finding in report["findings"] if finding["subject"] == "worker"]
        return [finding["id"] for finding in findings], "\n".join(line for f in findings for line in f["evidence"])

    return call


def test_the_root_cause_comes_first(examine):
    source = (
        "try:\n  import ctypes; ctypes.CDLL('libgone.so.9')\nexcept OSError:\n  raise KeyError('backend') from None"
    )
    ids, evidence = examine(source)
    assert ids == ["import-failed"]
    assert evidence.startswith("OSError: libgone.so.9") and "then KeyError: 'backend'" in evidence


def test_a_crash_names_the_signal_and_the_line(examine):
    ids, evidence = examine(
        "import ctypes, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nctypes.string_at(0)"
    )
    assert ids == ["import-crashed"] and "Segmentation fault" in evidence and 'worker.py", line 3' in evidence


@pytest.mark.parametrize(("leave", "id_"), [("sys.exit(0)", "import-failed"), ("os._exit(0)", "import-crashed")])
def test_an_exit_is_no_success(examine, leave, id_):
    ids, evidence = examine(f"import os, sys\nos.write(2, b'no licence \\xff')\n{leave}")
    assert ids == [id_] and "output: no licence" in evidence


def test_a_hang_shows_where_and_leaves_no_process(examine):
    source = "import subprocess\nhelper = subprocess.Popen(['sleep', '600'])\nprint(helper.pid)\nhelper.wait()"
    ids, evidence = examine(source, "--timeout", "3")
    assert ids == ["import-timed-out"] and 'worker.py", line 4' in evidence
    state = subprocess.run(["ps", "-o", "state=", "-p", evidence.split()[-1]], capture_output=True, text=True).stdout
    assert state.strip() in ("", "Z")


def test_a_thread_left_running_is_no_hang(examine):
    source = "import mcompat.auto, threading\nthreading.Thread(target=threading.Event().wait).start()"
    assert examine(source) == ([], "")


def test_patches_under_the_main_guard_are_not_on(examine):
    source = "if __name__ == '__main__':\n  import mcompat.auto"
    assert examine(source)[0] == ["patches-not-on"]


def test_credentials_in_a_childs_error_are_masked(examine, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    source = (
        "import os\nraise OSError(os.environ['WANDB_API_KEY'] + ' https://me:hunter2@index.example.invalid/simple')"
    )
    _, evidence = examine(source)
    assert "OSError: *** https://***@index.example.invalid/simple" in evidence and "hunter2" not in evidence
