import json
import subprocess
import sys

import pytest

from tests.checkpoints import published


@pytest.mark.parametrize(
    ("name", "writers", "kind"),
    [
        ("0.11.0-plain", ["0.11", "0.12", "0.13", "0.14"], "plain"),
        ("0.13.1-flattened", ["0.11", "0.12", "0.13", "0.14"], "fully_sharded_model_space"),
        ("0.15.3-buckets", ["0.15"], "dp_reshardable"),
    ],
)
def test_it_says_who_wrote_it_and_what_it_holds(command, tmp_path, name, writers, kind):
    code, text = command("inspect", published.unpack(name, tmp_path)[0], "--json")
    summary = json.loads(text)
    assert code == 0
    assert summary["written_by"] == writers
    assert [(one["format"], one["step"]) for one in summary["optimizers"]] == [(kind, 2)]
    assert summary["common_keys"] == ["args", "iteration", "optimizer"]
    # Two gated layers of width 16, their norms, and one or two vocabulary matrices.
    layers = 2 * (16 * 48 + 16 * 16 + 16 * 120 + 60 * 16 + 4 * 16) + 2 * 16
    assert summary["weights"]["elements"] == layers + 32 * 16 * (1 if published.FIXTURES[name].tied else 2)


@pytest.mark.core(">=0.16")
def test_it_says_why_the_unpatched_release_cannot_load_it(command, source):
    text = command("inspect", source)[1]
    assert "with mcompat     loads" in text
    assert "without mcompat  does not load" in text
    assert "from fully_sharded_model_space to fully_reshardable" in text


def test_neither_command_imports_torch_or_megatron(source, tmp_path):
    program = f"""
import sys
from mcompat.cli import main
assert main(["checkpoint", "inspect", {str(source)!r}]) == 0
assert main(["checkpoint", "convert", {str(source)!r}, {str(tmp_path / "copy")!r}, "--to", "0.21"]) == 0
print("imported:", sorted({{"torch", "megatron", "numpy"}} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("imported: []\n")
