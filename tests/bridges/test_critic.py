"""A critic gets the policy's weights and a fresh head, and the head never goes out in an export."""

import pytest
import torch

import mcompat
from tests.bridges.critics import assert_critic, head_of, load_critic
from tests.bridges.drivers import Driver, forward, run, start


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("stages", [1, 2])
def test_as_the_bridges_hook(checkpoint, tied, stages):
    saved = checkpoint("qwen3", tied)
    assert_critic(saved, run(load_critic, saved, pp=stages, ranks=stages))


@pytest.mark.parametrize("split", ["tp", "pp"])
def test_attached_before_a_separate_load(checkpoint, split):
    saved = checkpoint("llama", True)
    assert_critic(saved, run(load_critic, saved, as_hook=False, ranks=2, **{split: 2}))


def save_and_restore(checkpoint, path):
    start(pp=2)
    driver = Driver(checkpoint.path)
    trained, restored = driver.build(mcompat.attach_value_head), driver.build(mcompat.attach_value_head)
    if (head := head_of(trained)) is not None:
        head.copy_(torch.linspace(-1, 1, head.numel()))
    mcompat.save_value_head(trained, path)
    mcompat.load_value_head(restored, path)
    driver.load(restored)
    return forward(restored, checkpoint.inputs)


def test_a_trained_head_is_saved_and_survives_another_load(checkpoint, tmp_path):
    saved = checkpoint("qwen3", True)
    values = run(save_and_restore, saved, str(tmp_path / "head.pt"), ranks=2)[-1]
    torch.testing.assert_close(values[..., 0], saved.hidden @ torch.linspace(-1, 1, 32), rtol=0, atol=1e-4)
