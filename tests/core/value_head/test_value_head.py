import copy

import pytest
import torch

import mcompat
from tests.support import models, training
from tests.support.processes import LAYERS, patched, stock

pytestmark = pytest.mark.usefixtures("each_spec")


def critic(tied=False, **fields):
    return mcompat.attach_value_head(models.gpt(models.config(**fields), share_embeddings_and_output_weights=tied))


def values_and_reference(tied):
    models.initialize()
    hidden = models.gpt(post_process=False)
    last = models.gpt(share_embeddings_and_output_weights=tied)
    states = hidden(**models.batch())
    if hidden.decoder.final_layernorm is None:
        states = last.decoder.final_layernorm(states)
    assert mcompat.attach_value_head([last])[0] is last
    return last(**models.batch()).detach(), (states.transpose(0, 1) @ last.output_layer.weight.T).detach()


@pytest.mark.parametrize("tied", [False, True])
def test_values_are_the_final_hidden_states_times_the_head(tied):
    values, reference = patched(values_and_reference, tied)
    assert values.shape == (2, models.LENGTH, 1)
    torch.testing.assert_close(values, reference)


def bf16_values():
    models.initialize()
    return critic(bf16=True, params_dtype=torch.bfloat16).bfloat16()(**models.batch()).detach()


def test_a_bf16_model_gives_values_with_fp32_precision():
    values = patched(bf16_values)
    assert values.dtype == torch.float32
    assert not torch.equal(values, values.bfloat16().float())


def value_error(model, batch):
    output = model(**batch)
    return (output[..., 0] - batch["input_ids"] / 10).square() if output.shape[-1] == 1 else output


def training_losses(layout, **fields):
    models.initialize(**layout)
    ddp, optimizer = training.wrap(critic(tied=True, **fields))
    return [training.step(ddp, optimizer, seed, value_error) for seed in range(3)]


@pytest.mark.parametrize(
    ("layout", "fields"),
    [
        ({"tensor_model_parallel_size": 2}, {}),
        ({"tensor_model_parallel_size": 2}, {"sequence_parallel": True}),
        ({"pipeline_model_parallel_size": 2}, {}),
    ],
    ids=["tensor", "sequence", "pipeline"],
)
@pytest.mark.ci("0.11", "0.14", "0.17", "0.21")
def test_a_tied_critic_trains_on_two_ranks_as_on_one(layout, fields):
    two = patched(training_losses, layout, ranks=2, **fields)[0]
    assert two == pytest.approx(patched(training_losses, {}), abs=1e-5)


class Wrapper(torch.nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model
        self.share_embeddings_and_output_weights = True


def through_wrapper():
    models.initialize()
    wrapper = mcompat.attach_value_head(Wrapper(models.gpt(share_embeddings_and_output_weights=True)))
    head = wrapper.language_model.output_layer
    assert mcompat.attach_value_head(wrapper).language_model.output_layer is head
    return wrapper.language_model(**models.batch()).shape, wrapper.share_embeddings_and_output_weights


def test_the_inner_model_of_a_wrapper_gets_the_head_once():
    assert patched(through_wrapper) == ((2, models.LENGTH, 1), False)


def misuse():
    models.initialize()
    ddp, _ = training.wrap(models.gpt())
    spared = models.gpt()
    for model in (ddp, ddp.module, [spared, ddp]):
        with pytest.raises(mcompat.UsageError, match="already inside DistributedDataParallel"):
            mcompat.attach_value_head(model)
    with pytest.raises(mcompat.UsageError, match="holds 0 Megatron language models"):
        mcompat.attach_value_head(torch.nn.Linear(1, 1))
    with pytest.raises(mcompat.UsageError, match="without labels"):
        critic()(**models.batch(), labels=models.batch()["input_ids"])
    return spared(**models.batch()).shape[-1]


def test_misuse_is_refused_and_changes_nothing():
    assert patched(misuse) == models.VOCABULARY


def save(model, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder))


def load(model, folder):
    from megatron.core import dist_checkpointing

    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))


def scrambled_critic():
    model = critic()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += name != "output_layer.value_weight"
    return model


def check_checkpoints(folder):
    models.initialize()
    expected = critic()(**models.batch())
    policy = models.gpt()
    save(policy, folder / "policy")
    for restore in (lambda m: load(m, folder / "policy"), lambda m: m.load_state_dict(policy.state_dict())):
        model = scrambled_critic()
        restore(model)
        assert torch.equal(model(**models.batch()), expected)

    trained = mcompat.attach_value_head(models.gpt(), seed=1)
    assert not torch.equal(trained(**models.batch()), expected)
    save(trained, folder / "critic")
    foreign = models.gpt()
    foreign.output_layer = torch.nn.Linear(16, 1, bias=False)
    foreign.output_layer.weight.data.copy_(trained.output_layer.weight)
    save(foreign, folder / "foreign")
    for restore in (
        lambda m: load(m, folder / "critic"),
        lambda m: load(m, folder / "foreign"),
        lambda m: m.load_state_dict(copy.copy(trained.state_dict())),
        lambda m: m.load_state_dict(foreign.state_dict()),
    ):
        model = scrambled_critic()
        restore(model)
        assert torch.equal(model(**models.batch()), trained(**models.batch()))

    foreign.output_layer = torch.nn.Linear(16, 1)
    with pytest.raises(mcompat.UsageError, match=r"bias, output_layer\.bias"):
        critic().load_state_dict(foreign.state_dict())


def test_a_policy_checkpoint_leaves_the_head_fresh_and_a_critics_restores_it(tmp_path):
    patched(check_checkpoints, tmp_path)


def policy_into_critic(folder):
    models.initialize()
    save(models.gpt(), folder)
    load(critic(), folder)


@pytest.mark.core(">=0.16,<0.17")
def test_without_the_patch_a_policy_checkpoint_does_not_load(tmp_path):
    with pytest.raises(BaseException, match="value_weight"):
        stock(policy_into_critic, tmp_path, env={LAYERS: "local"})


def check_head_file(path):
    models.initialize(pipeline_model_parallel_size=2)
    trained, model = mcompat.attach_value_head(models.gpt(), seed=1), critic()
    with pytest.raises(mcompat.UsageError, match="No such file"):
        mcompat.load_value_head(model, path)
    with pytest.raises(mcompat.UsageError, match="has no value head"):
        mcompat.save_value_head(models.gpt(), path)
    mcompat.save_value_head([trained], path)
    mcompat.load_value_head(model, path)
    with pytest.raises(mcompat.UsageError, match=r"expected .*\(1, 32\)"):
        mcompat.load_value_head(critic(hidden_size=32), path)
    return model.post_process and (model.output_layer.weight.detach(), trained.output_layer.weight.detach())


def test_the_head_has_a_file_of_its_own_and_every_rank_hears_of_an_error(tmp_path):
    loaded, trained = patched(check_head_file, tmp_path / "head.pt", ranks=2)[1]
    linear = torch.nn.Linear(16, 1, bias=False)
    linear.load_state_dict(torch.load(tmp_path / "head.pt", weights_only=True))
    assert torch.equal(loaded, trained)
    assert torch.equal(linear.weight, trained)
