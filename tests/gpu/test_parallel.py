"""The selftest on TransformerEngine's layers, and training on two NCCL ranks against one."""

import functools
import pathlib
import tempfile

import pytest

from mcompat.selftest.layout import Layout
from tests.support import models
from tests.support.gpu import on_gpu


def run_stages(layout, folder):
    from mcompat.selftest import layers, requirements
    from mcompat.selftest.stages import STAGES, Run

    layers.choose("auto")
    # Ranks that share a card wait for their turn at each of the PPO stage's thousands of collectives.
    left_out = [*requirements.left_out(), *(["ppo"] if layout.ranks > 1 else [])]
    run = Run(layout, folder, lambda *_: None)
    return {name: stage(run) for name, stage in STAGES.items() if name not in left_out}


@functools.cache
def stages(layout):
    with tempfile.TemporaryDirectory() as folder:
        return on_gpu(run_stages, layout, pathlib.Path(folder), ranks=layout.ranks)[0]


def test_the_selftest_uses_transformer_engine():
    assert stages(Layout())["start"]["layers"].startswith("TransformerEngine 2.")
    assert stages(Layout())["start"]["optimizer"] == "transformer_engine's FusedAdam"
    assert {"fp8", "precision-aware"} <= set(stages(Layout()))


@pytest.mark.parametrize("kind", ["tp", "cp", "dp", "pp"])
def test_two_ranks_give_the_one_rank_losses(kind):
    for name in ("train", "experts", "save-and-resume"):
        losses, expected = (stages(layout)[name]["losses"] for layout in (Layout(**{kind: 2}), Layout()))
        assert losses == pytest.approx(expected, abs=2e-3 if kind == "cp" else 1e-4), name


def expert_losses(ranks):
    from mcompat.selftest import layers, passes
    from mcompat.selftest import models as tiny

    layers.choose("te")
    models.initialize(expert_model_parallel_size=ranks)
    experts = {"num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_token_dispatcher_type": "alltoall"}
    model = tiny.make_model(tiny.make_config(**experts, expert_model_parallel_size=ranks))
    return passes.language_model_losses(tiny.make_trainer(model), tiny.random_tokens(8))


def test_expert_parallelism_gives_the_one_rank_losses():
    assert on_gpu(expert_losses, 2, ranks=2)[0] == pytest.approx(on_gpu(expert_losses, 1), abs=1e-4)
