"""Save and resume on the installed release. tests/checkpoints does the same across releases."""

from dataclasses import replace

import pytest

from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.checkpoints import job, published
from tests.checkpoints.job import Job
from tests.checkpoints.scenarios import SCENARIOS
from tests.support.processes import patched, stock

QUICK = ("distributed-bf16-moe-critic", "plain-without-is-loading")
ON_SOME = {
    "plain": ("0.13", "0.19"),  # the `checkpoints` session has it on four more
    "distributed-unstepped": ("0.11", "0.14", "0.16", "0.21"),
    "buckets-to-one": ("0.11", "0.15", "0.18", "0.20"),
    "buckets-before-a-tied-weight": ("0.19",),
    "buckets-smaller-than-a-share": ("0.16",),
    "chain-without-is-loading": ("0.16",),
    "pipeline": ("0.11", "0.12"),
    "remainders-gathered": ("0.12", "0.21"),
    "remainders-in-buckets-to-torch": ("0.14", "0.20"),
    "ordinary-to-remainders": ("0.13", "0.19"),
    "plain-lower-rates": ("0.13", "0.21"),
    "rate-of-the-last-stage": ("0.11", "0.19"),
    "dense-first-stage-into-buckets": ("0.16",),
    "dense-first-stage-to-one": ("0.14", "0.18"),
}


def save(saved, folder):
    return patched(job.uninterrupted, saved, folder, ranks=saved.ranks)[0]


HERE = [name for name, scenario in SCENARIOS.items() if all(side.runs_here for side in scenario)]


def tier(name):
    return () if name in QUICK else pytest.mark.ci(*ON_SOME[name]) if name in ON_SOME else pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in HERE])
def test_the_resumed_run_is_the_uninterrupted_one(name, tmp_path):
    scenario = SCENARIOS[name]
    expected = save(scenario.saved, tmp_path)
    resumed = patched(job.resumed, scenario.resumed, tmp_path, ranks=scenario.resumed.ranks)[0]
    job.assert_resumed(scenario, resumed, expected)
    assert resumed["after"]["steps"] == [0 if scenario.saved.sgd else scenario.saved.steps + job.FURTHER_STEPS]


@pytest.mark.parametrize("name", published.FIXTURES)
def test_a_checkpoint_written_without_mcompat_on_old_torch_and_numpy_resumes(name, tmp_path):
    folder, expected = published.unpack(name, tmp_path)
    here = replace(published.FIXTURES[name], layout="one", fused=False, format=None)
    resumed = patched(job.resumed, here, folder, strict="raise_all")
    assert published.digest(resumed["before"]) == expected["digest"]
    assert resumed["before"]["steps"] == expected["steps"]
    assert resumed["losses"] == pytest.approx(expected["losses"], rel=2e-3 if here.bf16 else 1e-5)


@pytest.mark.ci("0.11", "0.14", "0.16", "0.19", "0.21")
def test_what_mcompat_writes_loads_without_it(tmp_path):
    fused = Job(fused=True, bf16=True)
    expected = save(fused, tmp_path)["before"]
    from_0_16 = replace(fused, metadata=(("distrib_optim_sharding_type", "fully_reshardable"),))
    job.assert_same_state(stock(job.loaded_by_stock, from_0_16 if matches(">=0.16") else fused, tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("0.11.0-plain", {"distributed": True}, "saved by an optimizer of the kind 'plain, mixed precision'"),
        ("0.11.0-flattened", {"decoupled_lr": 1e-3}, "no parameter group that matches .*max_lr=0.001"),
        ("0.15.3-buckets", {"buckets": True}, r"format dp_reshardable.*its buckets hold \[\[\d+\]\] elements"),
    ],
)
@pytest.mark.ci("0.11", "0.16", "0.21")
def test_state_without_an_exact_counterpart_is_refused_by_name(name, changes, message, tmp_path):
    here = replace(published.FIXTURES[name], layout="one", format=None, **changes)
    with pytest.raises(UnsupportedError, match=message):
        patched(job.resumed, here, published.unpack(name, tmp_path)[0])


def resume_with_the_layers_swapped(folder):
    from megatron.core.transformer.transformer_block import TransformerBlock

    build = TransformerBlock.__init__

    def register_layers_backwards(self, *args, **kwargs):
        build(self, *args, **kwargs)
        layers = self.layers._modules
        self.layers.named_modules = lambda *args, **kwargs: backwards(self.layers, layers, *args, **kwargs)

    def backwards(holder, layers, memo, prefix, remove_duplicate):
        for name in reversed(layers):
            yield from layers[name].named_modules(memo, f"{prefix}.{name}", remove_duplicate)

    TransformerBlock.__init__ = register_layers_backwards
    job.resumed(Job(bf16=True), folder)


@pytest.mark.ci("0.11", "0.16", "0.21")
def test_buckets_in_another_order_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"the main weights at the place of decoder\.layers"):
        patched(resume_with_the_layers_swapped, published.unpack("0.15.3-buckets", tmp_path)[0])


def resume_the_second_of_two(folder, bf16=True):
    """An actor and a critic of one shape share a checkpoint, and only a prefix tells their keys apart."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding

    def prefixed(run):
        request = run.request()
        add_prefix_for_sharding(request, "critic.")
        return request

    kind = Job(bf16=bf16, distributed=False)
    actor, critic, fresh = job.Run(kind), job.Run(kind, scale=2.0), job.Run(kind, scale=0.5)
    for run in (actor, critic):
        run.train(0, 2)
    with job.forking():
        dist_checkpointing.save({"actor": actor.request(), "critic": prefixed(critic)}, str(folder))
    state = dist_checkpointing.load({"critic": prefixed(fresh)}, str(folder))["critic"]
    fresh.model.load_state_dict(state["model"])
    fresh.optimizer.load_state_dict(state["optimizer"])
    return fresh.snapshot(), critic.snapshot()


@pytest.mark.ci("0.11", "0.21")
def test_a_prefixed_optimizer_gets_its_own_moments_without_is_loading(tmp_path):
    job.assert_same_state(*patched(resume_the_second_of_two, tmp_path))


@pytest.mark.ci("0.16")
def test_an_optimizer_with_no_key_to_prefix_is_not_guessed_at(tmp_path):
    with pytest.raises(UsageError, match="several optimizers; pass is_loading=True"):
        patched(resume_the_second_of_two, tmp_path, bf16=False)
