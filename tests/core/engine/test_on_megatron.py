"""The engine's traps that need torch or a real release."""

import importlib
import pathlib
import shutil
import sys
import warnings
import zipfile

import pytest
import torch

import mcompat
from mcompat.engine import Patch, wrap
from mcompat.engine.engine import Engine
from mcompat.engine.selection import Selection
from mcompat.versions import has, installed
from tests.support import toy
from tests.support.processes import fresh, stock


def compiled_results(root):
    with toy.installed(root) as package:
        package.write("maths", "import torch\n@torch.compile(backend='eager')\ndef double(x): return 2 * x")
        package.apply()
        double = package.load().double
        x = torch.ones(())
        return [float(torch.compile(function, backend="eager")(x)) for function in (double, lambda x: double(x))]


def test_torch_compile_runs_a_wrapper_around_a_compiled_function(tmp_path):
    assert stock(compiled_results, tmp_path) == [102, 102]


def compiled_rotation():
    target = "megatron.core.models.common.embeddings.rope_utils"
    module, x = sys.modules[target], torch.arange(4.0)
    expected = module._rotate_half(x, False) + 100
    Engine([Patch("plus", "", {}, [wrap(f"{target}:_rotate_half", toy.add_100)])]).apply(Selection(defaults=True))
    return torch.compile(lambda x: module._rotate_half(x, False), backend="eager")(x), expected


def test_torch_compile_runs_a_wrapper_around_megatrons_own_function():
    assert torch.equal(*stock(compiled_rotation))


def import_in_order(*names):
    with warnings.catch_warnings():
        warnings.simplefilter("error", mcompat.MCompatWarning)
        for name in names:
            importlib.import_module(name)
    return {status.id: status.state for status in mcompat.status()}


def test_auto_alone_patches_a_later_import_and_leaves_the_device_alone():
    states = fresh(import_in_order, "mcompat.auto", "megatron.timers", "megatron.core.optimizer")
    assert (states["optimizer-step-timers"], states["cpu-device"]) == ("applied", "disabled")


def import_past_a_restored_hook():
    saved = list(sys.meta_path)
    importlib.import_module("mcompat.auto")
    sys.meta_path[:] = saved
    import_in_order("megatron.core", "megatron.timers", "megatron.core.models.gpt")
    return {status.id: (status.state, status.late) for status in mcompat.status()}


def import_from_a_zip(root):
    archive = root / "megatron.zip"
    core = pathlib.Path(installed().path)
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in (core.parent, core, *core.rglob("*")):
            if path.suffix != ".pyc":
                zipped.write(path, path.relative_to(core.parent.parent))
    expected = installed().version, has("router-replay"), has("gated-fc1-stride")
    sys.path.insert(0, str(archive))
    assert installed().path.startswith(str(archive))
    assert (installed().version, has("router-replay"), has("gated-fc1-stride")) == expected
    return import_in_order("mcompat.auto", "megatron.core.models.gpt")


@pytest.mark.core("<0.12")
def test_megatron_is_patched_after_another_tool_restored_the_import_hooks():
    assert fresh(import_past_a_restored_hook)["forward-loss-mask"] == ("applied", False)


@pytest.mark.core("<0.12")
def test_megatron_is_patched_in_a_zip_archive(tmp_path):
    assert fresh(import_from_a_zip, tmp_path)["forward-loss-mask"] == "applied"


def import_renumbered_copy(root):
    """The installed release's code under a version that no one has tested."""
    core = pathlib.Path(installed().path)
    shutil.copytree(core, root / "megatron" / "core")
    info = root / "megatron" / "core" / "package_info.py"
    info.write_text(info.read_text().replace("MAJOR = 0", "MAJOR = 9"))
    importlib.import_module("mcompat.auto")
    sys.path.insert(0, str(root))
    with pytest.warns(mcompat.MCompatWarning, match="newer than the newest tested") as caught:
        importlib.import_module("megatron.core.optimizer")
    ours = [warning for warning in caught if warning.category is mcompat.MCompatWarning]
    return len(ours), {status.id: status.state for status in mcompat.status()}


@pytest.mark.core(">=0.21")
def test_an_untested_release_warns_once_and_gets_what_the_probes_confirm(tmp_path):
    warned, states = fresh(import_renumbered_copy, tmp_path)
    assert (warned, states["optimizer-step-timers"], states["forward-loss-mask"]) == (1, "applied", "skipped")
