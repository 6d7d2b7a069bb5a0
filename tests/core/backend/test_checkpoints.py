"""Checkpoint scenarios on the backend's layers, and between those and the local ones."""

from dataclasses import replace

import pytest

from tests.checkpoints import job
from tests.checkpoints.scenarios import SCENARIOS, Scenario
from tests.core.checkpoint.test_resume import save
from tests.support.processes import patched

_SOME = pytest.mark.ci("0.11", "0.16", "0.21")
_MARKS = {"distributed-bf16-moe-critic": (), "plain": _SOME, "data-to-tensor-parallel": pytest.mark.slow}
_MARKS |= {"expert-parallel": pytest.mark.slow, "pipeline": pytest.mark.slow}
CASES = [pytest.param(name, True, True, marks=marks) for name, marks in _MARKS.items()]
CASES += [pytest.param("distributed", saver, not saver, marks=_SOME) for saver in (False, True)]


@pytest.mark.parametrize(("name", "saved_on_it", "resumed_on_it"), CASES)
def test_the_resumed_run_is_the_uninterrupted_one(name, saved_on_it, resumed_on_it, tmp_path):
    saved, resumed = SCENARIOS[name]
    scenario = Scenario(replace(saved, te=saved_on_it), replace(resumed, te=resumed_on_it))
    expected = save(scenario.saved, tmp_path)
    job.assert_resumed(scenario, patched(job.resumed, scenario.resumed, tmp_path, ranks=resumed.ranks)[0], expected)
