"""A critic gets the policy's weights and a fresh head, and the head never goes out in an export."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import mcompat
from tests.bridges.critics import assert_critic, head_of, load_critic
from tests.bridges.drivers import Driver, error_of, forward, run, start
from tests.bridges.tiers import EACH_BRIDGE, NEWEST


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


def save_as_classifier(checkpoint, folder, **layout):
    start(**layout)
    driver = Driver(checkpoint.path)
    chunks = driver.build(mcompat.attach_value_head)
    driver.save(chunks, folder)
    return forward(chunks, checkpoint.inputs)


def values_from(path, inputs, **layout):
    start(**layout)
    return forward(Driver(str(path)).build(mcompat.attach_value_head), inputs)


@pytest.mark.parametrize(
    ("tied", "split"), [pytest.param(False, "pp", marks=EACH_BRIDGE), pytest.param(True, "tp", marks=NEWEST)]
)
def test_saved_as_a_token_classifier_and_loaded_from_it(checkpoint, tmp_path, tied, split):
    saved = checkpoint("qwen3", tied)
    values = run(save_as_classifier, saved, tmp_path, ranks=2, **{split: 2})[-1]
    model, found = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert model.config.architectures == ["Qwen3ForTokenClassification"]
    torch.testing.assert_close(model(**saved.inputs).logits, values, rtol=0, atol=1e-5)
    assert torch.equal(run(values_from, tmp_path, saved.inputs, ranks=2, **{split: 2})[-1], values)


def classifier(saved, folder, labels=1):
    model = transformers.AutoModelForTokenClassification.from_pretrained(saved.path, num_labels=labels).eval()
    model.score.bias.data.fill_(0.75)
    model.save_pretrained(folder)
    return model


def through_every_format(path, inputs, folder):
    """Each way of storing the head keeps its bias, or says that the critic needs one."""
    from megatron.core import dist_checkpointing

    start()
    driver = Driver(str(path))
    critic = driver.build(mcompat.attach_value_head)
    driver.save(critic, folder / "again")
    mcompat.save_value_head(critic, folder / "head.pt")
    (folder / "dist").mkdir()
    dist_checkpointing.save(critic[0].sharded_state_dict(), str(folder / "dist"))
    plain, with_bias = (mcompat.attach_value_head(driver.build(load=False), bias=bias) for bias in (False, True))
    assert "bias=True" in error_of(dist_checkpointing.load, plain[0].sharded_state_dict(), str(folder / "dist"))
    with_bias[0].load_state_dict(dist_checkpointing.load(with_bias[0].sharded_state_dict(), str(folder / "dist")))
    mcompat.load_value_head(plain, folder / "head.pt")
    assert plain[0].output_layer.value_bias == 0.75
    return forward(critic, inputs), forward(with_bias, inputs)


@pytest.mark.parametrize("labels", [pytest.param(1, marks=EACH_BRIDGE), pytest.param(2, marks=NEWEST)])
def test_a_classifier_that_transformers_made(checkpoint, tmp_path, labels):
    saved = checkpoint("llama")
    model = classifier(saved, tmp_path / "source", labels)
    if labels == 2:
        errors = run(error_of, values_from, tmp_path / "source", saved.inputs, ranks=2, pp=2)
        assert all("one label" in error for error in errors)
        return
    for values in run(through_every_format, tmp_path / "source", saved.inputs, tmp_path):
        torch.testing.assert_close(values, model(**saved.inputs).logits, rtol=0, atol=1e-5)
    assert load_file(tmp_path / "again" / "model.safetensors")["score.bias"] == 0.75
