import shutil

import pytest

from matrix.api_data import changes, generate
from matrix.api_data.wheels import from_wheel, read_package
from mcompat.scan import api
from mcompat.scan.values import PACKAGES
from mcompat.versions.table import CORE_RELEASES

OLDEST = CORE_RELEASES[0]


def test_the_shipped_data_is_what_the_generator_reads_from_the_wheel(wheel):
    read = read_package("megatron.core", from_wheel(wheel("megatron_core", OLDEST)), OLDEST, {})
    assert read == api.load().entries(OLDEST), "run `nox -s api`"


def test_the_data_stays_small():
    assert sum(api.path_of(package).stat().st_size for package in PACKAGES) < 1_000_000


def test_the_changes_of_a_release_are_listed():
    listed = list(changes.changes(api.load(), "0.15.3", "0.16.1"))
    (gone,) = [line for line in listed if line.startswith("- megatron.core.optimizer:get_megatron_optimizer(")]
    assert "no_weight_decay_cond, scale_lr_cond, lr_mult" in gone
    assert "+ megatron.core.typed_torch" in listed
    assert "- megatron.core.enums:ModelType.retro_encoder" in listed


def test_a_definition_that_moved_behind_a_forwarder_is_no_change():
    listed = changes.changes(api.load(), "0.20.1", "0.21.0")
    assert not [line for line in listed if line.startswith("- megatron.core.transformer.torch_norm:WrappedTorchNorm")]


def test_a_new_release_that_drops_a_patchs_target_fails_the_command(wheel, tmp_path, capsys):
    """The oldest wheel under a new number has lost everything that was added since."""
    shutil.copy(wheel("megatron_core", OLDEST), tmp_path / "megatron_core-0.99.0-py3-none-any.whl")
    before = api.path_of("megatron.core").read_bytes()
    assert generate.main([str(tmp_path), "--changes", "0.99.0"]) == 1
    printed = capsys.readouterr().out
    assert "- megatron.core.utils:unwrap_model\n" in printed
    assert "rotary-keywords: 0.99.0 has no megatron.core.models.common.embeddings.rotary_pos_embedding:Multi" in printed
    assert api.path_of("megatron.core").read_bytes() == before


def test_a_missing_wheel_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        generate.main([str(tmp_path), "--check"])
    assert f"no wheel of megatron-core {OLDEST}" in capsys.readouterr().err
