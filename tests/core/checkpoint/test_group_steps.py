"""TransformerEngine's and apex's Adam keep an int in each parameter group, and no entry before the first step."""

from dataclasses import replace

import pytest

import mcompat
from tests.checkpoints import job
from tests.checkpoints.job import Job
from tests.support.examples import example
from tests.support.processes import patched

CHAIN = Job(fused=True, moe=True, experts_apart=True, bf16=True)


@example("unstepped-chain", True)
def first_steps(ask, chain=CHAIN):
    with job.with_its_adam(chain):
        run = job.Run(chain)
        if ask:
            run.request()
        return run.train(0, 2)


@pytest.mark.core(">=0.14,<0.16")  # 0.15 has the fix
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("layout", ["one", "ep2"])
def test_asking_a_chain_for_its_state_before_the_first_step_changes_nothing(layout, distributed):
    chain = replace(CHAIN, layout=layout, distributed=distributed)
    asked, unasked = (patched(first_steps, ask, chain, ranks=chain.ranks) for ask in (True, False))
    assert asked == unasked


def without_the_patch():
    mcompat.apply(skip="unstepped-chain")
    first_steps(True)


@pytest.mark.core("==0.14.*")
def test_without_the_patch_it_cannot_step_afterwards():
    with pytest.raises(TypeError, match="NoneType"):
        patched(without_the_patch)


def resumed_after(steps, scenario, folder):
    with job.with_its_adam(scenario):
        run = job.Run(scenario, scale=0.5)
        run.train(0, steps)
        run.load(folder)
        return run.finish()


@pytest.mark.ci("0.11", "0.14", "0.21")
@pytest.mark.parametrize("steps", [0, 1], ids=["new", "used"])
def test_torchs_count_reaches_the_group_as_an_int(tmp_path, steps):
    chain = replace(CHAIN, bf16=False)
    expected = patched(job.uninterrupted, replace(chain, fused=False), tmp_path)
    job.assert_same_run(patched(resumed_after, steps, chain, tmp_path), expected, 1e-4)
