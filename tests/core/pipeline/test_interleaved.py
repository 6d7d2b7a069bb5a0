"""Two ranks with two chunks each must train exactly like the whole model on one rank."""

import pytest
import torch

import mcompat
from mcompat.errors import UnsupportedError
from mcompat.selftest.weights import shards
from mcompat.versions import matches
from tests.support import models, training
from tests.support.processes import patched, stock

SHAPE = {"num_layers": 4}
TIED = {"share_embeddings_and_output_weights": True}


def whole_model_losses():
    models.initialize()
    ddp, optimizer = training.wrap(models.gpt(models.config(**SHAPE), **TIED))
    return [training.step(ddp, optimizer, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def reference():
    return stock(whole_model_losses)


def interleaved_config(**fields):
    models.initialize(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)
    p2p = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    return models.config(virtual_pipeline_model_parallel_size=2, **SHAPE, **p2p, **fields)


def chunks_by_argument(config):
    from megatron.core import parallel_state as mpu

    return [
        models.gpt(
            config,
            vp_stage=stage,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            **TIED,
        )
        for stage in range(2)
    ]


def chunks_by_global_rank(config):
    from megatron.core import parallel_state as mpu

    chunks = []
    for stage in range(2):
        mpu.set_virtual_pipeline_model_parallel_rank(stage)
        ends = {"pre_process": mpu.is_pipeline_first_stage(), "post_process": mpu.is_pipeline_last_stage()}
        chunks.append(models.gpt(config, **ends, **TIED))
    mpu.set_virtual_pipeline_model_parallel_rank(0)
    return chunks


def wrap_predicates(module_name):
    """As another patcher would, with code that lives in `module_name`."""
    from megatron.core import parallel_state as mpu

    for name in ("is_pipeline_first_stage", "is_pipeline_last_stage", "is_rank_in_embedding_group"):
        namespace = {"__name__": module_name, "inner": getattr(mpu, name)}
        setattr(mpu, name, eval("lambda *args, **kwargs: inner(*args, **kwargs)", namespace))


def train(build, patcher=None):
    from megatron.core import parallel_state as mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    mcompat.apply()  # takes up MCOMPAT_ENABLE
    if patcher:
        wrap_predicates(patcher)
    config = interleaved_config(finalize_model_grads_func=finalize_model_grads)
    chunks = build(config)
    seen = {
        "layers": [[layer.layer_number for layer in chunk.decoder.layers] for chunk in chunks],
        "saved_as": [
            {shard.global_offset[0] for shard in shards(chunk.sharded_state_dict()) if ".layers." in shard.key}
            for chunk in chunks
        ],
        "last_stage": mpu.is_pipeline_last_stage(),
        "last_stage_in_step": set(),
        "losses": [],
    }
    wrapped = [DistributedDataParallel(config, DistributedDataParallelConfig(), chunk) for chunk in chunks]
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), wrapped)

    def forward_step(iterator, model):
        seen["last_stage_in_step"].add((wrapped.index(model), mpu.is_pipeline_last_stage()))
        return training.next_token_losses(model, next(iterator)), lambda x: (x.mean(), {"loss": x.mean().item()})

    for seed in range(2):
        batches = [models.batch(1, seed=4 * seed + index) for index in range(4)]
        for model in wrapped:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches), iter(batches)],
            model=wrapped,
            num_microbatches=4,
            seq_length=models.LENGTH,
            micro_batch_size=1,
        )
        optimizer.step()
        seen["last_stage"] &= mpu.is_pipeline_last_stage()
        seen["losses"].append(sum(report["loss"] for report in reports) / 4)
    return seen


@pytest.mark.parametrize(
    "patcher", ["another_tool", pytest.param("megatron.core.fork", marks=pytest.mark.core("<0.13"))]
)
def test_vp_stage_trains_and_saves_the_right_layers(reference, patcher):
    first, last = patched(train, chunks_by_argument, patcher, ranks=2)
    assert (first["layers"], last["layers"]) == ([[1], [3]], [[2], [4]])
    assert (first["saved_as"], last["saved_as"]) == ([{0}, {2}], [{1}, {3}])
    assert last["losses"] == pytest.approx(reference, abs=1e-5)
    # With no arguments, the question is about the rank, whichever chunk is running.
    assert (first["last_stage"], last["last_stage"]) == (False, True)
    assert last["last_stage_in_step"] == {(0, True), (1, True)}


def test_the_global_rank_keeps_its_meaning(reference):
    env = {"MCOMPAT_ENABLE": "global-virtual-rank"} if matches(">=0.13") else {}
    first, last = patched(train, chunks_by_global_rank, "megatron.core.fork", ranks=2, env=env)
    assert (first["layers"], last["layers"]) == ([[1], [3]], [[2], [4]])
    assert last["losses"] == pytest.approx(reference, abs=1e-5)
    assert last["last_stage_in_step"] == {(0, False), (1, True)}


def answers_as_the_program_changes_style():
    from megatron.core import parallel_state as mpu

    mcompat.apply(only="global-virtual-rank")
    chunks_by_argument(interleaved_config())
    about_the_rank = mpu.is_pipeline_last_stage()
    mpu.set_virtual_pipeline_model_parallel_rank(0)
    return about_the_rank, mpu.is_pipeline_last_stage()


def test_the_global_rank_counts_only_while_the_program_keeps_it():
    assert patched(answers_as_the_program_changes_style, ranks=2)[1] == (True, False)


def build_only(build):
    build(interleaved_config())


@pytest.mark.core("<0.13")
def test_stock_rejects_vp_stage():
    with pytest.raises(TypeError, match="vp_stage"):
        stock(build_only, chunks_by_argument, ranks=2)


@pytest.mark.core(">=0.13")
@pytest.mark.parametrize(
    ("run", "error", "message"),
    [(stock, AssertionError, "vp_stage must be"), (patched, UnsupportedError, "MCOMPAT_ENABLE=global-virtual-rank")],
)
def test_a_missing_stage_is_never_guessed(run, error, message):
    with pytest.raises(error, match=message):
        run(build_only, chunks_by_global_rank, ranks=2)


def output_types():
    from megatron.core.transformer.module import Float16Module

    config = interleaved_config(bf16=True, params_dtype=torch.bfloat16)
    types = []
    for chunk in chunks_by_argument(config):
        model = Float16Module(config, chunk)
        model.set_input_tensor(torch.ones(models.LENGTH, 2, config.hidden_size, dtype=torch.bfloat16))
        types.append((model.vp_stage, model(**models.batch()).dtype))
    return types


@pytest.mark.core("<0.14")
def test_only_the_last_chunk_converts_its_output():
    assert patched(output_types, ranks=2) == [
        [(0, torch.bfloat16), (1, torch.bfloat16)],
        [(0, torch.bfloat16), (1, torch.float32)],
    ]
