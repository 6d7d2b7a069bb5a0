"""Load a critic, and check its values against transformers' hidden states."""

import torch

import mcompat
from tests.bridges.drivers import Driver, assert_exported, export, forward, start


def head_of(chunks):
    return next((p.detach() for name, p in chunks[-1].named_parameters() if name.endswith("value_weight")), None)


def load_critic(checkpoint, as_hook=True, **layout):
    start(**layout)
    driver = Driver(checkpoint.path)
    if as_hook:
        chunks = driver.build(mcompat.attach_value_head)
    else:
        chunks = mcompat.attach_value_head(driver.build(load=False))
        driver.load(chunks)
    return forward(chunks, checkpoint.inputs), head_of(chunks), export(driver, chunks)


def assert_critic(checkpoint, results):
    values, head, _ = results[-1]
    assert 0.005 < head.std() < 0.05  # fresh: the checkpoint's weights have a deviation of 0.2
    torch.testing.assert_close(values, checkpoint.hidden @ head.T, rtol=0, atol=1e-5)
    for *_, exported in results:
        assert_exported(exported, {name: w for name, w in checkpoint.weights.items() if name != "lm_head.weight"})
