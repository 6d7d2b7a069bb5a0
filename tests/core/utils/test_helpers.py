"""The same checks run on the releases that have each helper, which vouch for the expected values."""

import gc
import pickle

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models, training
from tests.support.processes import patched, stock


def group_helpers():
    from megatron.core import parallel_state as mpu
    from megatron.core import utils
    from megatron.core.pipeline_parallel.utils import is_pp_first_stage, is_pp_last_stage
    from megatron.core.transformer.moe.moe_utils import get_tokens_per_expert_and_token_count as count_tokens

    models.initialize(tensor_model_parallel_size=2, expert_tensor_parallel_size=1)
    pick, rank = utils.get_tensor_model_parallel_group_if_none, torch.distributed.get_rank()
    own = [torch.distributed.new_group([member]) for member in range(2)][rank]
    assert pick(own) is own
    both = pick(None)
    assert both is mpu.get_tensor_model_parallel_group()
    assert pick(None, is_expert=True) is mpu.get_expert_tensor_parallel_group()
    assert [utils.get_pg_rank(group) for group in (None, own, both)] == [0, 0, rank]
    assert [utils.get_pg_size(group) for group in (None, own, both)] == [1, 1, 2]
    assert [utils.get_pg_src_rank(group) for group in (None, own, both)] == [0, rank, 0]
    assert (is_pp_first_stage(both), is_pp_last_stage(both)) == (rank == 0, rank == 1)
    routes = torch.tensor([[[1, 1, 0], [0, 0, 0]], [[0, 1, 1], [1, 1, 0]]][rank], dtype=torch.bool)
    counts, local, total = count_tokens(routes, both, topk=2, with_padding_mask=True)
    assert (counts.tolist(), total) == ([2, 3, 1], 3)
    assert local == (3 if matches(">=0.16,<0.20") else rank + 1)  # those releases reduce the local count in place
    assert count_tokens(routes, both)[1:] == (2, 4)


def test_group_helpers():
    patched(group_helpers, ranks=2)


def plain_helpers(folder):
    from megatron.core import activations, config, utils
    from megatron.core.dist_checkpointing.strategies.async_utils import _disable_gc
    from megatron.core.dist_checkpointing.strategies.filesystem_async import _process_memory
    from megatron.core.enums import Fp8Recipe
    from megatron.core.msc_utils import open_file
    from megatron.core.pipeline_parallel.schedules import get_schedule_table
    from megatron.core.pipeline_parallel.utils import is_vp_first_stage, is_vp_last_stage
    from megatron.core.transformer.enums import LayerType
    from megatron.core.transformer.utils import is_layer_window_attention as windowed
    from megatron.core.typed_torch import apply_module

    assert utils.get_tensor_model_parallel_group_if_none(None) is None  # before torch.distributed is up
    assert [utils.deprecate_inference_params(*pair) for pair in ((1, 2), (None, 2), (None, None))] == [1, 2, None]
    wrapped = utils.WrappedTensor(x := torch.tensor([-1.0, 2.0]))
    assert wrapped.unwrap() is x
    with pytest.raises(RuntimeError, match="unwrapped"):
        wrapped.unwrap()
    assert activations.squared_relu(x).tolist() == [0, 4]
    assert activations.quick_gelu(x).tolist() == pytest.approx([-0.154204, 1.935659], abs=1e-6)
    assert activations.fast_gelu(x).tolist() == pytest.approx([-0.158808, 1.954598], abs=1e-6)
    assert apply_module(torch.nn.ReLU())(x).tolist() == [0, 2]
    microbatches, chunks = zip(*get_schedule_table(5, 2, 3), strict=True)
    assert (microbatches, chunks) == ((0, 1, 2, 0, 1, 2, 3, 4, 3, 4), (0, 0, 0, 1, 1, 1, 0, 0, 1, 1))
    stages = [(None, None), (0, 1), (0, 2), (1, 2)]
    assert [is_vp_first_stage(*stage) for stage in stages] == [True, True, True, False]
    assert [is_vp_last_stage(*stage) for stage in stages] == [True, True, False, True]
    assert [windowed((4, 0), skip, 2) for skip in (None, 2, 3, [1, 0])] == [True, False, True, False]
    assert not windowed(None, None, 1)
    assert (pickle.loads(pickle.dumps(LayerType.decoder)).value, Fp8Recipe.delayed) == (4, "delayed")
    assert not config.is_experimental_enabled()
    config.set_experimental_flag(True)
    assert config.is_experimental_enabled()
    assert config.ENABLE_EXPERIMENTAL is True
    with open_file(folder / "note", "w") as file:
        file.write("kept")
    assert (folder / "note").read_text() == "kept"
    with _disable_gc():
        assert not gc.isenabled()
    assert gc.isenabled()
    assert _process_memory() > 2**20

    ranges = []
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = ranges.append, lambda: ranges.append("end")
    for enabled in (False, True):
        utils.configure_nvtx_profiling(enabled)
        utils.nvtx_range_push("layer", suffix="mlp")
        utils.nvtx_range_pop("layer", suffix="mlp")
    assert ranges == ["layer.mlp", "end"]


def test_plain_helpers(tmp_path):
    patched(plain_helpers, tmp_path, distributed=False)


def model_helpers():
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.distributed.fsdp import FullyShardedDataParallel
    from megatron.core.fp8_utils import correct_amax_history_if_needed, get_fp8_context
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
    from megatron.core.utils import unwrap_model

    models.initialize()
    config, spec = models.config(bf16=True), get_gpt_layer_local_spec()
    assert get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False, vp_stage=None) is None
    with get_fp8_context(config):
        model = models.gpt(config, mtp_block_spec=None)
    assert not model.mtp_process
    correct_amax_history_if_needed([model])
    ddp, _ = training.wrap(half := Float16Module(config, model))
    assert (unwrap_model(ddp), unwrap_model([ddp, model])) == (model, [model, model])
    assert unwrap_model(ddp, (DistributedDataParallel,)) is half
    assert not isinstance(ddp, FullyShardedDataParallel | str)
    MTPLossLoggingHelper.track_mtp_metrics(loss_scale=1, iteration=0, writer=None, total_loss_dict=(totals := {}))
    assert totals == {}
    if matches("<0.12"):
        with pytest.raises(UnsupportedError, match=r"GPTModel\(mtp_block_spec=.*0\.12 or later"):
            models.gpt(config, mtp_block_spec=spec)
        vars(config).update(mtp_num_layers=1, fp8="e4m3")  # as in a framework's subclass
        with pytest.raises(UnsupportedError, match="mtp_num_layers=1"):
            get_gpt_mtp_block_spec(config, spec, False)
        with pytest.raises(UnsupportedError, match="fp8='e4m3'"):
            get_fp8_context(config)


def test_model_helpers():
    patched(model_helpers)


def fsdp_type_checks():
    from megatron.core.distributed import DistributedDataParallelConfig, FullyShardedDataParallel
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter as adapter

    for implementation in (adapter.FullyShardedDataParallelV1, adapter.FullyShardedDataParallelV2):
        assert isinstance(object.__new__(implementation), (str, FullyShardedDataParallel))
    with pytest.raises(UnsupportedError, match="subclass FullyShardedDataParallelV1"):
        type("Subclass", (FullyShardedDataParallel,), {})
    # Building one needs a GPU; a call without a module must get as far as the real constructor.
    with pytest.raises(Exception) as failure:
        FullyShardedDataParallel(None, DistributedDataParallelConfig(), None)
    assert any(isinstance(entry.locals.get("self"), adapter.FullyShardedDataParallelV1) for entry in failure.traceback)


@pytest.mark.core(">=0.20")
def test_the_fsdp_factory_is_a_class():
    with pytest.raises(TypeError, match="must be a type"):
        stock(fsdp_type_checks)
    patched(fsdp_type_checks)


def model_types():
    from megatron.core.enums import ModelType
    from megatron.core.transformer.enums import ModelType as TransformerModelType

    for enum in (ModelType, TransformerModelType):
        assert enum.encoder_or_decoder != enum.encoder_and_decoder
    assert pickle.loads(pickle.dumps(ModelType.retro_decoder)) is ModelType["retro_decoder"]
    return ModelType(2).name


@pytest.mark.core(">=0.17,<0.20")
def test_model_type_members():
    with pytest.raises(AttributeError, match="encoder_and_decoder"):
        stock(model_types)
    assert patched(model_types) == "encoder_and_decoder"
