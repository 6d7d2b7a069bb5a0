import pytest

from mcompat.cli import main
from mcompat.patches.manifest import PATCHES
from mcompat.patches.symptoms import for_error


def found(text):
    return [patch.id for patch in for_error(text, PATCHES)]


def test_each_patch_is_found_by_its_symptom_inside_a_log():
    assert [p.id for p in PATCHES if p.id not in found(f"[rank3]: Traceback\r\n[rank3]: {p.symptom}\r\n")] == []


@pytest.mark.parametrize(
    ("text", "id_"),
    [
        (
            "TypeError: Mine.__init__() got an unexpected keyword argument 'moe_extended_tp'",
            "transformer-config-fields",
        ),
        ("TypeError: GPTModel.forward() got an unexpected keyword argument 'padding_mask'", "forward-padding-mask"),
        ("ImportError: cannot import name 'nvtx_range_pop' from 'megatron.core.utils' (/a/utils.py)", "nvtx-ranges"),
        ("AttributeError: module 'numpy' has no attribute\n  'product'", "checkpoint-numpy-product"),
    ],
)
def test_an_error_finds_its_patch_alone(text, id_):
    assert found(text) == [id_]


def test_the_command(capsys):
    assert main(["patches", "--error", "module 'numpy' has no attribute 'product'"]) == 0
    assert "Kind        compatibility" in capsys.readouterr().out
    assert [main(["patches", "--error", text]) for text in ("KeyError: 'loss_mask'", " ")] == [1, 2]
