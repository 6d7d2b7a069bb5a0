"""Faults of tensor and pipeline parallelism that the sweep's model does not reach. The right value is one rank's."""

import pytest
import torch

import mcompat
from mcompat.selftest.weights import shards
from mcompat.versions import matches
from tests.support import models, training
from tests.support.examples import example
from tests.support.notices import said
from tests.support.processes import patched, stock


@example("reduce-non-contiguous")
def transposed_sums(ranks=None):
    from megatron.core import tensor_parallel

    models.initialize(**{"tensor_model_parallel_size": ranks} if ranks else {})
    x = torch.ones(2, 3, requires_grad=True)
    with said() as messages:
        tensor_parallel.copy_to_tensor_model_parallel_region(x).T.backward(torch.ones(3, 2))
        value = tensor_parallel.reduce_from_tensor_model_parallel_region(torch.ones(2, 3).T)
    return x.grad.unique().tolist(), value.unique().tolist(), len(messages)


@pytest.mark.core("<0.20")
def test_a_non_contiguous_tensor_is_summed():
    faulty = matches("<0.19")
    assert patched(transposed_sums, 2, ranks=2) == [([2], [2], int(faulty))] * 2
    assert stock(transposed_sums, 2, ranks=2)[0][:2] == (([1], [1]) if faulty else ([2], [2]))


def gradients(build, ranks, skip=(), **fields):
    """This rank's part of each gradient, by its name and offset in a checkpoint."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

    mcompat.apply(skip=skip)
    models.initialize(tensor_model_parallel_size=ranks)
    model, batch = build(**fields).cuda(), {name: tensor.cuda() for name, tensor in models.batch().items()}
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    ddp(**batch, labels=batch["input_ids"]).mean().backward()
    finalize_model_grads([ddp])
    for parameter in model.parameters():
        parameter.data.copy_(parameter.main_grad)
    return [
        (s.key, s.global_offset, s.prepend_axis_num, s.data.detach().cpu()) for s in shards(model.sharded_state_dict())
    ]


def differing(whole, ranks):
    """The names whose gradients are not one rank's."""
    names = set()
    for key, offset, prepended, part in (each for rank in ranks for each in rank):
        [right] = [data for name, start, _, data in whole if name == key and start[:prepended] == offset[:prepended]]
        right = right[tuple(slice(a, a + size) for a, size in zip(offset[prepended:], part.shape, strict=True))]
        names |= {key.split(".")[-2]} if (part - right).norm() > 1e-5 * right.norm() else set()
    return names


@example("mla-tensor-parallel-gradients")
def latent_logits():
    return latent_gpt(num_layers=1)(**models.batch())


def latent_gpt(spec="get_gpt_layer_local_spec", **fields):
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"), 8)
    config = models.config(MLATransformerConfig, **sizes, **fields, qk_layernorm=True, normalization="LayerNorm")
    return models.gpt(config, getattr(gpt_layer_specs, spec)(multi_latent_attention=True, qk_layernorm=True))


@pytest.mark.parametrize("sequence_parallel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_latent_attention_under_tensor_parallelism(sequence_parallel):
    whole, split = patched(gradients, latent_gpt, 1), {"sequence_parallel": sequence_parallel, "ranks": 2}
    assert differing(whole, patched(gradients, latent_gpt, 2, **split)) == set()
    wrong = differing(whole, patched(gradients, latent_gpt, 2, "mla-tensor-parallel-gradients", **split))
    assert "linear_kv_down_proj" in wrong


def gated_gpt():
    return models.gpt(models.config(num_query_groups=1, attention_output_gate=True))


@example("output-gate-few-kv-heads")
def gated_logits():
    return gated_gpt()(**models.batch())


@pytest.mark.core(">=0.16,<0.18")
def test_an_output_gate_with_fewer_key_value_heads_than_ranks():
    assert differing(stock(gradients, gated_gpt, 1), patched(gradients, gated_gpt, 2, ranks=2)) == set()
    if matches("<0.17"):
        with pytest.raises(RuntimeError, match="is invalid for input of size"):
            stock(gradients, gated_gpt, 2, ranks=2)


def loss_errors():
    """Against torch's cross-entropy: of smoothed labels' loss and gradient, and of the loss of gathered logits."""
    from megatron.core import tensor_parallel

    models.initialize(tensor_model_parallel_size=2)
    rank, size, batch = torch.distributed.get_rank(), models.VOCABULARY, models.batch()
    labels = batch["input_ids"]
    whole = torch.randn(*labels.shape, size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    right = torch.nn.functional.cross_entropy(
        whole.mT, labels, reduction="none", label_smoothing=0.1 * size / (size - 1)
    )
    mine = whole.detach().chunk(2, -1)[rank].clone().requires_grad_()
    loss = tensor_parallel.vocab_parallel_cross_entropy(mine * 1, labels, 0.1)
    (right.sum() + loss.sum()).backward()
    pairs = [(loss, right), (mine.grad, whole.grad.chunk(2, -1)[rank])]
    gathering, split = models.gpt(parallel_output=False), models.gpt()
    losses = [model(**batch, labels=labels) for model in (gathering, split)]
    sum(losses).sum().backward()
    pairs += [losses, [model.output_layer.weight.grad for model in (gathering, split)]]
    return [bool((got - want).abs().max() > 1e-5) for got, want in pairs]


def test_cross_entropy_under_tensor_parallelism():
    assert patched(loss_errors, ranks=2) == [[False] * 4] * 2
    assert stock(loss_errors, ranks=2) == [[True] * 4] * 2


def norm_of_the_sinks(ranks):
    models.initialize(tensor_model_parallel_size=ranks)
    model = models.gpt(models.config(softmax_type="learnable"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("softmax_offset" in name)
    ddp, optimizer = training.wrap(model)
    training.next_token_losses(ddp, models.batch()).sum().backward()
    return float(optimizer.step()[1])


@pytest.mark.core(">=0.15")
@pytest.mark.ci("0.15", "0.20")
def test_the_gradient_norm_counts_every_ranks_attention_sinks():
    right = pytest.approx(stock(norm_of_the_sinks, 1), rel=1e-5)
    assert patched(norm_of_the_sinks, 2, ranks=2)[0] == right
    assert (stock(norm_of_the_sinks, 2, ranks=2)[0] == right) == matches(">=0.21")


def _communicator(**fields):
    """The object with the pipeline's exchanges, and the keywords that each takes."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import p2p_communication as p2p

    config = models.config(virtual_pipeline_model_parallel_size=None, **fields)
    if hasattr(p2p, "P2PCommunicator"):
        return p2p.P2PCommunicator(parallel_state.get_pipeline_model_parallel_group(), config), {}
    return p2p, {"config": config}


def exchange_of_two_shapes():
    models.initialize(pipeline_model_parallel_size=2)
    pipeline, keywords = _communicator(variable_seq_lengths=True, moe_token_dispatcher_type="alltoall")
    activation, gradient = torch.ones(2, 3, 4), torch.zeros(3, 2, 4)
    received = pipeline.send_forward_backward_recv_forward_backward(activation, gradient, True, True, (), **keywords)
    return [(tuple(tensor.shape), tensor.sum().item()) for tensor in received]


@pytest.mark.core("<0.21")
def test_two_ranks_exchange_tensors_of_different_shapes():
    right = [((2, 3, 4), 24), ((3, 2, 4), 0)]
    assert patched(exchange_of_two_shapes, ranks=2) == [right] * 2
    assert stock(exchange_of_two_shapes, ranks=2) == [right if matches(">=0.20") else right[::-1]] * 2


def memory_outlives_deallocation():
    from megatron.core.pipeline_parallel.schedules import deallocate_output_tensor

    models.initialize(pipeline_model_parallel_size=2)
    pipeline, keywords = _communicator(batch_p2p_comm=False)
    activation, is_first = torch.ones(2, 3, 4), torch.distributed.get_rank() == 0
    memory = torch.multiprocessing.reductions.StorageWeakRef(activation.untyped_storage())
    sent = activation if is_first else None
    _, handles = pipeline.send_forward_recv_forward(sent, not is_first, (2, 3, 4), overlap_p2p_comm=True, **keywords)
    torch.distributed.barrier()
    deallocate_output_tensor(activation, True)
    held = not memory.expired()
    for handle in handles.values():
        handle.wait()
    return held


@pytest.mark.core("<0.18")
def test_a_send_keeps_its_memory():
    assert [run(memory_outlives_deallocation, ranks=2)[0] for run in (stock, patched)] == [False, True]


@example("two-rank-pipeline-order", "_batched_p2p_ops")
@example("pipeline-send-in-flight", "_p2p_ops")
def empty_exchange(name):
    from megatron.core.pipeline_parallel import p2p_communication

    tensors = {f"tensor_{verb}_{side}": None for verb in ("send", "recv") for side in ("prev", "next")}
    peers = {"group": torch.distributed.group.WORLD, "prev_pipeline_rank": 0, "next_pipeline_rank": 0}
    return getattr(p2p_communication, name)(**tensors, **peers)
