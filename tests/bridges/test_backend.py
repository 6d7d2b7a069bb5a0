"""Which layers a bridge builds where the torch backend is on."""

import pytest

from tests.bridges.drivers import Driver, assert_round_trip, round_trip, run, start

SETTING = {"MCOMPAT_BACKEND": "torch"}


def first_norm(checkpoint):
    start()
    return next(name for name, _ in Driver(checkpoint.path).build()[0].named_parameters() if "norm" in name)


def test_the_cpu_device_alone_changes_no_name(checkpoint):
    assert run(first_norm, checkpoint("qwen3")).endswith("layers.0.input_layernorm.weight")


def test_the_setting_gives_tes_names(checkpoint):
    assert run(first_norm, checkpoint("qwen3"), env=SETTING).endswith("linear_qkv.layer_norm_weight")


@pytest.mark.parametrize(
    "layout", [{}, *(pytest.param({kind: 2}, marks=pytest.mark.slow) for kind in ("tp", "ep"))], ids=str
)
def test_experts_go_in_and_out(checkpoint, layout):
    saved = checkpoint("qwen3_moe")
    assert_round_trip(saved, run(round_trip, saved, ranks=2 if layout else 1, env=SETTING, **layout))
