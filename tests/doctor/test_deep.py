"""`--deep` and `--import` on real Megatron."""

import pytest

from matrix import environments
from tests.doctor.sites import Interpreter, edit, write

LATE_AND_REPLACED = """
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import transformer_layer
import mcompat.auto

RotaryEmbedding.forward = lambda self, length: None
"""


@pytest.mark.slow
def test_a_save_that_fails(tmp_path):
    report = Interpreter(environments.core("0.12.3"), tmp_path).doctor(
        "--deep", MCOMPAT_DISABLE="checkpoint-write-item", CUDA_VISIBLE_DEVICES=""
    )
    assert report.ids() == ["checkpoint-failed"]
    assert report.outcomes()["save"] == "failed" and "resume" not in report.outcomes()
    assert "_write_item()" in report.evidence("checkpoint-failed")


@pytest.mark.slow
def test_a_backend_that_stops_megatron_from_importing(row, shelf):
    row.put_first_on_path(shelf.get("transformer-engine==2.20.2"))
    report = row.doctor("--deep")
    assert "empty `transformer-engine` meta package" in report.evidence("import-failed", "transformer-engine")
    assert report.outcomes()["import megatron-core"] == "failed" and report.outcomes()["save and resume"] == "skipped"


def test_patches_that_came_late_or_were_replaced(row):
    write(row.cwd / "worker.py", LATE_AND_REPLACED)
    report = row.doctor("--import", "worker")
    assert report.ids() == ["patch-late", "patch-replaced"]
    assert report.patch("rotary-keywords")["state"] == "replaced" and report.patch("pp-rank")["late"]


def test_a_patch_that_fails_on_a_fork(healthy):
    write(healthy.cwd / "worker.py", "import mcompat.auto\nimport megatron.core.models.gpt")
    rotary = healthy.packages / "megatron/core/models/common/embeddings/rotary_pos_embedding.py"
    edit(rotary, "    def forward(", "    def compute(")
    edit(rotary, "class RotaryEmbedding(nn.Module)", "class RotaryEmbedding")
    report = healthy.doctor("--import", "worker")
    assert report.finding("patch-failed", "rotary-keywords")["severity"] == "error"
    assert report.patch("rotary-keywords")["state"] == "failed"


@pytest.mark.slow
def test_the_error_behind_a_framework_that_cannot_load_its_megatron_engine(row, shelf):
    row.put_first_on_path(shelf.get("verl==0.9.1"))
    finding = row.doctor("--deep").finding("import-failed", "verl")
    assert finding["evidence"][0].startswith("ModuleNotFoundError") and "Install the package" in finding["remedy"]
