import json

import pytest

from tests.support import models, training
from tests.support.processes import stock
from tests.workers.installs import PROGRAMS, ROOT


@pytest.fixture(scope="module")
def report(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")  # also the home, where Ray writes files of its own
    printed = installed.output("python", PROGRAMS / "local_ray.py", folder / "store", ROOT, HOME=str(folder))
    return json.loads(printed.splitlines()[-1])


def test_a_drivers_patches_do_not_reach_its_actors(report):
    assert report["driver only"] == {"patches_on": False, "torch_imported": False}


def test_both_recipes_turn_the_patches_on_without_importing_torch(report):
    assert [*report["recipe"], report["hook"]] == [{"patches_on": True, "torch_imported": False}] * 3


def test_on_a_running_cluster_only_the_runtime_env_reaches_the_workers(report):
    assert report["running"] == {"driver only": False, "job": True, "actor": True}


def one_rank_losses():
    models.initialize()
    ddp, optimizer = training.wrap(models.gpt())
    return [training.step(ddp, optimizer, seed) for seed in range(2)]


def test_two_patched_actors_take_the_steps_of_one_unpatched_rank(report, installed):
    expected = stock(one_rank_losses)
    assert len(report["steps"]) == 2
    for actor in report["steps"]:
        assert actor["losses"] == pytest.approx(expected, abs=1e-5)
        assert actor["positions"] == [0, 1, 2, 3]
        assert actor["mcompat"].startswith(str(installed.site_packages))
