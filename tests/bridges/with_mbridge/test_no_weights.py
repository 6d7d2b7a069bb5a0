import shutil

from tests.bridges.drivers import error_of, logits, run
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE


def test_a_folder_with_only_a_config(checkpoint, tmp_path):
    saved = checkpoint("qwen3")
    shutil.copy(f"{saved.path}/config.json", tmp_path)
    assert "has no safetensors weights" in run(error_of, logits, saved._replace(path=str(tmp_path)))
