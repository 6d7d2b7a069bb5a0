"""What only TransformerEngine can do is refused without it, and the CPU device does not see one that is installed."""

import os
import subprocess
import sys

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("low-precision-needs-te")
def logits(**fields):
    models.initialize()
    return models.gpt(models.config(**fields))(**models.batch())


@pytest.mark.parametrize("fields", [{"fp8": "hybrid"}, *([{"fp4": "e2m1"}] if matches(">=0.15") else [])])
def test_a_low_precision_format_is_refused(fields):
    with pytest.raises(UnsupportedError, match=f"{next(iter(fields))}=.* without TransformerEngine"):
        patched(logits, **fields)


@pytest.mark.core(">=0.12")
def test_unpatched_fp8_changes_nothing():
    assert torch.equal(stock(logits, fp8="hybrid"), stock(logits))


@pytest.mark.core(">=0.16,<0.17")
def test_the_cpu_device_never_imports_packages_that_need_a_gpu(tmp_path):
    for name in ("transformer_engine", "apex", "flash_attn"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    env = {**os.environ, "MCOMPAT_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    program = "import mcompat.auto, megatron.core.models.gpt.gpt_layer_specs, megatron.core.optimizer"
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
