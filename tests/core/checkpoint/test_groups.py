"""Each parameter resumes with the settings of the group that it was saved in."""

import copy
from dataclasses import replace

import pytest

from mcompat.errors import UnsupportedError
from mcompat.patches.checkpoint.impl import param_groups
from tests.checkpoints import job
from tests.checkpoints.job import Job
from tests.checkpoints.scenarios import LAYERED_RATES
from tests.support.processes import patched, stock

LAYERED = Job(scaled=LAYERED_RATES)


@pytest.mark.ci("0.12", "0.21")
def test_groups_are_known_by_their_parameters_when_their_rates_are_swapped(tmp_path):
    expected = patched(job.uninterrupted, LAYERED, tmp_path)
    swapped = replace(LAYERED, scaled=(("linear_fc2", 0.01), ("linear_proj", 0.1)))
    job.assert_same_run(patched(job.resumed, swapped, tmp_path), expected, 1e-4)


@pytest.mark.ci("0.16")
@pytest.mark.parametrize(
    ("scaled", "message"),
    [
        (LAYERED_RATES[:1], r"linear_proj\.weight\[\d\] was in"),
        ((*LAYERED_RATES, ("linear_fc1", 0.5)), "no group of their own"),
    ],
    ids=["joined", "divided"],
)
def test_other_groups_than_the_saved_ones_are_refused(scaled, message, tmp_path):
    patched(job.uninterrupted, LAYERED, tmp_path)
    with pytest.raises(UnsupportedError, match=message):
        patched(job.resumed, replace(LAYERED, scaled=scaled), tmp_path)


def rates_after_a_plain_state_dict(distributed):
    own = Job(distributed=distributed, decoupled_lr=3e-3)
    saved, resumed = job.Run(own), job.Run(replace(own, lr=1e-3))
    saved.train(0, 1)
    resumed.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
    return sorted(group["max_lr"] for group in resumed.optimizer.param_groups)


@pytest.mark.ci("0.19", "0.21")
@pytest.mark.parametrize("distributed", [False, True])
def test_a_plain_state_dict_loads_with_a_changed_rate_as_up_to_0_18(distributed):
    assert patched(rates_after_a_plain_state_dict, distributed) == [3e-3, 1e-2, 1e-2]


@pytest.mark.core(">=0.21")
def test_unpatched_it_raises():
    with pytest.raises(ValueError, match="group"):
        stock(rates_after_a_plain_state_dict, False)


def factor(rate, multiplier):
    return {"max_lr": rate, "lr_mult": multiplier, "wd_mult": 1.0}


def own(rate, is_default=False):
    return {**factor(rate, 1.0), "default_config": is_default}


@pytest.mark.filterwarnings("ignore:.*another schedule")
@pytest.mark.parametrize(
    ("saved", "live", "rates"),
    [
        ([factor(1, 1), factor(1, 0.1)], [factor(0.1, 0.1), factor(0.1, 1)], [0.1, 1]),
        ([own(1, True), own(0.1), own(0.01)], [own(0.1, True), own(0.001), own(0.01)], [1, 0.01, 0.1]),
        ([own(1, True), own(0.1), own(0.01)], [own(0.1, True), own(0.1), own(0.01)], [1, 0.1, 0.01]),
        ([own(1, True), own(0.1)], [factor(0.1, 1), factor(0.1, 0.1)], [1, 0.1]),
        ([factor(1, 1), factor(1, 0.1)], [own(0.1, True), own(0.01)], [1, 0.1]),
        pytest.param([own(1, True), own(0.1)], [own(1, True), own(0.3)], [1, 0.1], marks=pytest.mark.core(">=0.14")),
        ([own(1, True), own(0.1), own(0.01)], [own(0.1, True), own(0.01)], None),
        ([own(1, True), own(0.1), own(0.01)], [own(1, True), own(0.3), own(0.03)], None),
    ],
)
def test_without_a_record_groups_are_known_by_their_multipliers_or_refused(saved, live, rates):
    matching = param_groups.Matching(live, saved, "it")
    if rates is None:
        with pytest.raises(UnsupportedError, match="has no parameter group that matches"):
            matching.groups()
        return
    param_groups.restore_schedules(groups := matching.groups())
    assert [group["max_lr"] * group["lr_mult"] for group in groups] == pytest.approx(rates)
