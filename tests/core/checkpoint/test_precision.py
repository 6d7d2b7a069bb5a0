"""The precision-aware and the offloading optimizer. tests/checkpoints/with_te.py runs the real ones on a GPU."""

import tempfile
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.patches.checkpoint.impl import remainders
from mcompat.versions import matches
from tests.checkpoints import fused_adam, job
from tests.checkpoints.scenarios import AWARE
from tests.support.examples import example
from tests.support.processes import patched, stock


def test_every_low_half_survives_a_split_but_for_a_tie_that_was_rounded_down():
    main = torch.arange(0x3F7F0000, 0x3F820000, dtype=torch.int32).view(torch.float32)
    main = torch.cat([main, -main, torch.tensor([0.0, -0.0])])
    for was_joined, inexact in ((True, []), (False, [1 + 2**-8, -1 - 2**-8])):
        weights = remainders.rounded(main, was_joined)
        back = remainders.join(weights, remainders.split(main, weights))
        assert main[back != main].tolist() == inexact
        assert (back - main).abs().max() <= 2**-23


def only(optimizer):
    (member,) = getattr(optimizer, "chained_optimizers", [optimizer])
    return member


@example("checkpoint-precision-aware")
def gathered_main_weights_are_the_weights():
    with job.with_its_adam(AWARE):
        run = job.Run(AWARE)
        run.train(0, 1)
    optimizer = only(run.optimizer)
    (states,) = optimizer.get_parameter_state_dp_zero()[0].values()
    weights = optimizer.buffers[0].param_data[: len(states["param"])].float()
    return torch.allclose(states["param"], weights, rtol=2**-8, atol=0) and not torch.equal(states["param"], weights)


def test_a_gather_gives_whole_main_weights():
    assert patched(gathered_main_weights_are_the_weights)
    if matches(">=0.14"):
        assert not stock(gathered_main_weights_are_the_weights)


def through_a_file_of_its_own():
    with job.with_its_adam(AWARE), tempfile.NamedTemporaryFile() as file:
        saved, resumed = job.Run(AWARE), job.Run(AWARE, scale=0.5)
        saved.train(0, 2)
        saved.optimizer.save_parameter_state(file.name)
        resumed.model.load_state_dict(saved.model.state_dict())
        resumed.optimizer.load_state_dict(saved.optimizer.state_dict())
        resumed.optimizer.load_parameter_state(file.name)
        return resumed.finish(), saved.finish()


@pytest.mark.ci("0.11", "0.21")
def test_save_parameter_state_resumes():
    job.assert_same_run(*patched(through_a_file_of_its_own))


def with_the_weights_elsewhere(saving, resuming, folder):
    """As ROLL and verl save, and with the weights loaded last."""
    from megatron.core import dist_checkpointing

    with job.with_its_adam(saving), job.forking():
        saved, resumed = job.Run(saving), job.Run(resuming, scale=0.5)
        saved.train(0, 2)
        dist_checkpointing.save(saved.request()["optimizer"], str(folder))
        resumed.optimizer.load_state_dict(
            dist_checkpointing.load(resumed.request(is_loading=True)["optimizer"], folder)
        )
        resumed.model.load_state_dict(saved.model.state_dict())
        return resumed.finish(), saved.finish()


@pytest.mark.ci("0.14", "0.16")
def test_the_optimizer_may_be_saved_without_the_weights(tmp_path):
    job.assert_same_run(*patched(with_the_weights_elsewhere, AWARE, AWARE, tmp_path))


@pytest.mark.ci("0.14", "0.16")
def test_remainders_without_their_weights_are_refused_by_an_ordinary_optimizer(tmp_path):
    saved = replace(AWARE, format="dp_reshardable")
    with pytest.raises(UnsupportedError, match="holds only the remainders"):
        patched(with_the_weights_elsewhere, saved, replace(saved, precision=None), tmp_path)


@example("checkpoint-offloading", core="<0.21")
def count_on_the_gpu_after_a_resume():
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    class Halved(HybridDeviceOptimizer):
        def _get_sub_optimizer_param_groups(self, fraction):
            on_cpu, _, *tables = super()._get_sub_optimizer_param_groups(fraction)
            return on_cpu[:1], on_cpu[1:], *tables

    def fused(groups):
        return fused_adam.GroupStepAdam(groups, lr=0.1, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0)

    # `load_state_dict` leaves the count in the groups.
    groups = [{"params": [torch.nn.Parameter(torch.ones(2))], "step": 0} for _ in range(2)]
    optimizer = Halved(groups, cpu_optimizer_cls=torch.optim.AdamW, gpu_optimizer_cls=fused, lr=0.1)
    for _ in range(3):
        optimizer._sync_hdo_param_groups_to_sub_optimizers()
        for part, group in zip(optimizer.sub_optimizers, groups, strict=True):
            group["params"][0].grad = torch.ones(2)
            part._optimizer_step_post_hooks.clear()  # they copy back to a GPU, and nothing here came from one
            part.step()
        optimizer._sync_sub_optimizers_state_to_hdo()
    return optimizer.gpu_optimizer.param_groups[0]["step"]


@pytest.mark.core(">=0.12")
def test_the_offloading_optimizer_goes_on_counting():
    assert patched(count_on_the_gpu_after_a_resume) == 3
    assert stock(count_on_the_gpu_after_a_resume) == (3 if matches(">=0.21") else 1)


@example("checkpoint-offloading", core=">=0.21")
def classes_in_the_saved_groups():
    with job.with_its_adam(AWARE):
        groups = job.Run(replace(AWARE, offload=1.0)).optimizer.state_dict()["optimizer"]["param_groups"]
    return sorted({key for group in groups for key, value in group.items() if isinstance(value, type)})


@pytest.mark.core(">=0.12")
def test_its_saved_groups_name_no_class():
    assert patched(classes_in_the_saved_groups) == []
    assert stock(classes_in_the_saved_groups) == ["cpu_optimizer_cls", "gpu_optimizer_cls"]


@example("checkpoint-gather-memory")
def gathered_state():
    from torch.distributed import distributed_c10d

    run = job.Run(job.Job(layout="dp2" if torch.distributed.get_world_size() > 1 else "one", buckets=True))
    run.train(0, 1)
    sizes, check = [], distributed_c10d._check_single_tensor
    with mock.patch.object(
        distributed_c10d, "_check_single_tensor", lambda t, n: sizes.append(t.numel()) or check(t, n)
    ):
        state = only(run.optimizer).get_parameter_state_dp_zero(use_gloo_comm=False, return_on_all_ranks=True)
    return next(iter(state[0].values())), max(sizes, default=0)


@pytest.mark.core(">=0.15")
@pytest.mark.ci("0.15", "0.21")
def test_a_gather_in_slices_gives_every_rank_what_megatrons_does():
    expected, whole = stock(gathered_state, ranks=2)[0]
    for actual, largest in patched(gathered_state, ranks=2):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert 0 < largest <= expected["numel_unpadded"] / 30 < whole
