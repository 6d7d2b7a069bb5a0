import pytest
import torch

from tests.support import models, training
from tests.support.processes import patched, stock

EXPERTS = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall"}


def losses(layout=None, **fields):
    models.initialize(**layout or {})
    ddp, optimizer = training.wrap(models.gpt(models.config(**fields)))
    return [training.step(ddp, optimizer, seed) for seed in range(3)]


def test_training_is_bit_identical_with_and_without_the_patches():
    assert patched(losses) == stock(losses)


@pytest.mark.parametrize("layout", [{}, {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}])
@pytest.mark.ci("0.11", "0.16", "0.21")
def test_two_gloo_ranks_give_the_one_rank_losses(layout):
    assert stock(losses, layout, ranks=2)[0] == pytest.approx(stock(losses), abs=1e-5)


@pytest.mark.ci("0.11", "0.16", "0.21")
def test_expert_parallelism_gives_the_one_rank_losses():
    layout = {"expert_model_parallel_size": 2}
    two = patched(losses, layout, ranks=2, **layout, **EXPERTS)[0]
    assert two == pytest.approx(patched(losses, **EXPERTS), abs=1e-5)


def gradient_with_dropout(**fields):
    models.initialize()
    model = models.gpt(models.config(hidden_dropout=0.5, attention_dropout=0.5, **fields))
    model(**models.batch()).square().sum().backward()
    return model.embedding.word_embeddings.weight.grad


def test_recomputation_replays_the_same_dropout():
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    assert torch.equal(stock(gradient_with_dropout, **recompute), stock(gradient_with_dropout))


def devices():
    index = torch.cuda.current_device()
    spellings = ["cuda", f"cuda:{index}", index, torch.device("cuda", index)]
    made = [torch.ones(1, device=device) for device in spellings] + [torch.ones(1).to(device) for device in spellings]
    made += [torch.ones(1).cuda(), torch.nn.Linear(1, 1).cuda(index).weight, torch.cuda.LongTensor([1])]
    made.append(torch.nn.Linear(1, 1).to(index).weight)
    with torch.device("cuda"):
        made.append(torch.ones(1))
    with torch.device("meta"):
        meta = torch.ones(1)
    return {tensor.device.type for tensor in made}, meta.device.type


def test_every_spelling_of_the_cuda_device_means_the_cpu_and_meta_stays_meta():
    assert stock(devices) == ({"cpu"}, "meta")


def scattered_columns():
    part = torch.empty(2, 2)
    columns = [column.to(0) for column in torch.arange(8.0).view(2, 4).chunk(2, dim=1)]
    torch.distributed.scatter(part, columns if torch.distributed.get_rank() == 0 else None)
    return part.tolist()


def test_a_strided_view_sent_to_the_device_scatters_by_value():
    assert stock(scattered_columns, ranks=2) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
