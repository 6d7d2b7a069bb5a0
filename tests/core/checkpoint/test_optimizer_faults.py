"""Each fault of the optimizers' own methods, without its patch and with it."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

import mcompat
from mcompat.errors import UsageError
from mcompat.versions import matches
from tests.checkpoints import job
from tests.checkpoints.job import Job
from tests.checkpoints.scenarios import SCENARIOS
from tests.support.processes import patched, stock

# As published, the distributed optimizer of 0.12 cannot step without TransformerEngine.
steps_unpatched = pytest.mark.core("!=0.12.*")


def ask_before_the_first_step():
    request = job.Run(Job()).request(is_loading=True)["optimizer"]
    return {group["step"] for group in request["optimizer"]["param_groups"]}


def test_an_optimizer_that_has_not_stepped_can_ask_for_its_state():
    assert patched(ask_before_the_first_step) == {0}
    with pytest.raises(AssertionError):
        stock(ask_before_the_first_step)


def step_count_after_reloading():
    run = job.Run(Job())
    run.train(0, 1)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.train(1, 1)
    return run.snapshot()["steps"]


@steps_unpatched
def test_each_parameter_counts_its_own_steps_after_loading():
    assert patched(step_count_after_reloading) == [2]
    assert stock(step_count_after_reloading)[0] > 10


def step_count_after_a_stale_entry():
    run = job.Run(Job(bf16=True))
    run.train(0, 2)
    (optimizer,) = getattr(run.optimizer, "chained_optimizers", [run.optimizer])
    parameter = next(run.model.parameters())
    tensors = {**optimizer._get_main_param_and_optimizer_states(parameter), "step": torch.tensor(0.0)}
    with torch.no_grad():
        optimizer._set_main_param_and_optimizer_states(parameter, tensors)
    return run.snapshot()["steps"]


@pytest.mark.core(">=0.16,<0.21")
def test_a_stale_step_entry_does_not_replace_the_restored_count():
    assert patched(step_count_after_a_stale_entry) == [2]
    assert stock(step_count_after_a_stale_entry) == [0, 2]


def default_format():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("mcompat").addHandler(handler)
    run = job.Run(Job())
    run.train(0, 1)
    return [run.request()["optimizer"]["param_state_sharding_type"] for _ in range(2)][-1], messages


def test_the_default_format_is_replaced_only_where_it_cannot_be_written():
    if matches("<0.16"):
        assert patched(default_format) == ("fully_sharded_model_space", [])
        return
    used, (message,) = patched(default_format)
    assert used == "fully_reshardable"
    assert "fully_sharded_model_space" in message
    assert "fully_reshardable" in message
    with pytest.raises(RuntimeError, match="flattened_range"):
        stock(default_format)


def main_weights_that_differ_from_their_parameter():
    run = job.Run(Job(buckets=True, metadata=(("distrib_optim_sharding_type", "fully_reshardable"),)))
    run.train(0, 1)
    request = run.request()
    weights = {(entry.key, id(entry.data)): entry for entry in request["model"].values() if hasattr(entry, "key")}
    mains = [state["param"] for state in request["optimizer"]["param_state"].values()]
    return [
        main.key
        for main in mains
        if not any(main.key.endswith(key) and torch.equal(main.data, entry.data) for (key, _), entry in weights.items())
    ]


@pytest.mark.core(">=0.15")
def test_fully_reshardable_state_is_cut_at_the_right_places_with_several_buckets():
    assert patched(main_weights_that_differ_from_their_parameter) == []
    assert bool(stock(main_weights_that_differ_from_their_parameter)) == matches("<0.20")


def main_weights_are_their_parameters():
    run = job.Run(Job(bf16=True, critic=True, fp32_head=True))
    (optimizer,) = getattr(run.optimizer, "chained_optimizers", [run.optimizer])
    states = {
        parameter: optimizer._get_main_param_and_optimizer_states(parameter) for parameter in run.model.parameters()
    }
    return all(torch.equal(state["param"], parameter.flatten().float()) for parameter, state in states.items())


def test_each_parameter_finds_its_own_state_when_some_stay_in_fp32():
    assert patched(main_weights_are_their_parameters)
    assert stock(main_weights_are_their_parameters) == matches(">=0.20")


def test_sgd_gets_its_momentum_back(tmp_path):
    sgd = Job(distributed=False, sgd=True)
    forgetful = replace(sgd, is_loading=False)
    expected = patched(job.uninterrupted, sgd, tmp_path)
    for resumed in (sgd, forgetful):
        job.assert_same_run(patched(job.resumed, resumed, tmp_path), expected)
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        stock(job.resumed, sgd, tmp_path)
    symptom = (KeyError, "state") if matches(">=0.12") else (AssertionError, r"momentum_buffer of \S+ is off by 1$")
    with pytest.raises(symptom[0], match=symptom[1]):
        job.assert_same_run(stock(job.resumed, forgetful, tmp_path), expected)


@pytest.mark.parametrize(("sgd", "missing"), [(True, "exp_avg"), (False, "momentum_buffer")])
@pytest.mark.ci("0.11", "0.16", "0.21")
def test_adam_and_sgd_do_not_take_each_others_state(sgd, missing, tmp_path):
    patched(job.uninterrupted, Job(distributed=False, sgd=sgd), tmp_path)
    with pytest.raises(CheckpointException, match=rf"optimizer\.state\.{missing}"):
        patched(job.resumed, Job(distributed=False, sgd=not sgd, is_loading=False), tmp_path)


def resume_with_another_optimizer(folder):
    def allocate(inner, config):
        for parameter in (parameter for group in inner.param_groups for parameter in group["params"]):
            inner.state[parameter] = {"step": torch.tensor(0.0), "square_avg": torch.zeros_like(parameter)}

    def build():
        run = job.Run(Job(distributed=False, is_loading=False))
        (outer,) = getattr(run.optimizer, "chained_optimizers", [run.optimizer])
        adam = outer.optimizer
        groups = [{key: group[key] for key in group.keys() - adam.defaults.keys()} for group in adam.param_groups]
        outer.optimizer, outer.init_state_fn = torch.optim.RMSprop(groups), allocate
        return run

    saved, resumed = build(), build()
    saved.train(0, 2)
    saved.save(folder)
    resumed.load(folder)
    return saved.train(2, 2), resumed.train(2, 2)


@pytest.mark.ci("0.11", "0.14", "0.16", "0.19", "0.21")
def test_any_optimizer_gets_its_state_without_is_loading(tmp_path):
    uninterrupted, resumed = patched(resume_with_another_optimizer, tmp_path)
    assert resumed == uninterrupted


def resume_from_a_copied_request(copier, folder):
    from megatron.core import dist_checkpointing

    run = job.Run(copier)
    request = run.request()
    state = dist_checkpointing.load({**request, "optimizer": dict(request["optimizer"])}, str(folder))
    run.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.ci("0.11", "0.16", "0.21")
def test_a_copied_request_that_asks_for_no_moments_is_refused(tmp_path):
    plain = Job(distributed=False, bf16=True)
    patched(job.uninterrupted, plain, tmp_path)
    with pytest.raises(UsageError, match="pass is_loading=True"):
        patched(resume_from_a_copied_request, plain, tmp_path)


def save_without_cutting(name, folder):
    mcompat.apply(skip=["checkpoint-bucket-ends"])
    job.uninterrupted(SCENARIOS[name].saved, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        pytest.param("buckets-before-a-tied-weight", "global plan", marks=pytest.mark.core(">=0.15,<0.20")),
        pytest.param("buckets-smaller-than-a-share", "empty bucket", marks=pytest.mark.core(">=0.15,<0.21")),
    ],
)
def test_megatron_cannot_save_some_ends_of_buckets(name, message, tmp_path):
    with pytest.raises((Exception, CheckpointException), match=message):
        patched(save_without_cutting, name, tmp_path, ranks=2)
