import json
import subprocess

import pytest

import mcompat
from tests.workers.installs import PROGRAMS, Venv, uv

IMPORTED = "import sys; print(sorted(sys.modules))"


def test_pip_adds_mcompat_alone_and_leaves_torch_where_it_was(installed, other):
    assert installed.distributions() == {"mcompat"}
    torch = "import importlib.metadata as m; d = m.distribution('torch'); print(d.version, d.locate_file(''))"
    assert installed.output("python", "-c", torch) == other.output("python", "-c", torch)


def test_a_git_url_install_works_outside_the_checkout_and_brings_no_torch(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Snapshot"]):
        subprocess.run([*git, *step], check=True)
    venv = Venv(tmp_path, shared=False)
    uv("pip", "install", "--python", venv.python, f"mcompat @ git+{source.as_uri()}")

    assert not venv.distributions() & {"torch", "numpy", "megatron_core"}
    assert venv.output("mcompat", "--version") == f"mcompat {mcompat.__version__}"
    (tmp_path / "program.py").write_text("from megatron.core.utils import unwrap_model")
    assert "program.py:1: covered" in venv.output("mcompat", "scan", "program.py", "--to", "0.12")
    assert "'mcompat._startup'" in venv.output("python", "-c", IMPORTED, MCOMPAT_AUTO="1")


def test_the_pth_file_imports_nothing_while_the_variable_is_unset(installed, other):
    assert installed.output("python", "-c", IMPORTED) == other.output("python", "-c", IMPORTED)


def test_the_variable_loads_only_the_trigger_until_megatron_is_imported(installed):
    off, on = (installed.output("python", "-c", IMPORTED, MCOMPAT_AUTO=value) for value in ("", "1"))
    added = set(json.loads(on.replace("'", '"'))) - set(json.loads(off.replace("'", '"')))
    assert added == {"mcompat", "mcompat._startup", "mcompat._trigger", "mcompat._settings", "mcompat.errors"}


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False)])
def test_the_variable_reaches_every_kind_of_child(installed, value, expected):
    report = json.loads(installed.output("python", PROGRAMS / "children.py", MCOMPAT_AUTO=value))
    assert report == dict.fromkeys(["main", "fork", "spawn", "forkserver", "shell"], expected)


def test_the_cpu_device_reaches_a_spawned_child_that_never_imports_mcompat(installed):
    assert installed.output("python", PROGRAMS / "spawner.py", MCOMPAT_DEVICE="cpu") == "cpu"
