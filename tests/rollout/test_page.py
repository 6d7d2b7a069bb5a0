"""The code in docs/rollout.md: each way to build an engine, then the sync and the check."""

import re
from pathlib import Path

import local_engines
import pytest
import torch

from mcompat.selftest.model.drivers import MBridge
from tests.bridges import drivers
from tests.rollout.test_engines import run
from tests.support.syncing import TOKENS

PAGE = Path(__file__).parents[2] / "docs" / "rollout.md"
USE, *ENGINES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def follow(block, old, new):
    drivers.start()
    driver = MBridge(new.path)
    names = {"path": old.path, "actor": driver.build(), "bridge": driver.bridge, "sequences": TOKENS, "options": {}}
    for engine in ("vllm", "sglang"):
        if f"import {engine}" in block:
            names["options"] = getattr(local_engines, f"{engine}_options")(torch.float32, 56)
    exec(block + USE, names)
    return names["gap"]


@pytest.mark.parametrize("block", ENGINES, ids=["vllm", "sglang", "transformers"])
def test_the_pages_code(checkpoint, block):
    assert run(follow, block, *(checkpoint("qwen3", seed=seed, head_dim=32) for seed in range(2))) < 1e-4
