import copy

import pytest
import torch

from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.support import models, training
from tests.support.processes import patched, stock

NEW, OLD = ("ProcessGroupCollection", "pg_collection"), ("ModelCommProcessGroups", "model_comm_pgs")


def bundle_class(name):
    from megatron.core import process_groups_config

    return getattr(process_groups_config, name)


def losses(name=None, keyword=None):
    from megatron.core import parallel_state as mpu

    models.initialize()
    bundle = {keyword: bundle_class(name).use_mpu_process_groups()} if name else {}
    model = models.gpt(**bundle)
    if name:
        layer = model.decoder.layers[0]
        for module in (model, model.decoder, layer, layer.self_attention):
            assert module.pg_collection.tp is module.model_comm_pgs.tp is mpu.get_tensor_model_parallel_group()
            assert module.pg_collection.dp_cp is mpu.get_data_parallel_group(with_context_parallel=True)
    ddp, optimizer = training.wrap(model)
    return [training.step(ddp, optimizer, seed) for seed in range(2)]


def test_either_name_trains_the_same_model():
    assert patched(losses, *NEW) == patched(losses, *OLD) == stock(losses)


def test_stock_has_one_name_at_most():
    with pytest.raises((ImportError, AttributeError), match=r"ProcessGroup|process_groups_config"):
        stock(losses, *(OLD if matches(">=0.15") else NEW))


def reduced_gradient(style, group_kind):
    """Each rank's gradient is its rank plus one; DDP averages them over the group that it is given."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    models.initialize()
    rank = torch.distributed.get_rank()
    alone = [torch.distributed.new_group([member]) for member in range(2)][rank]
    group = alone if group_kind == "alone" else torch.distributed.new_group([0, 1])
    data, model = {"dp": group, "dp_cp": group, "expt_dp": group}, {"tp": alone, "pp": alone, "ep": alone}
    if style == "new":
        bundles = {"pg_collection": bundle_class("ProcessGroupCollection")(**data, **model)}
    else:
        bundles = {"grad_comm_pgs": bundle_class("GradCommProcessGroups")(), "model_comm_pgs": bundle_class(OLD[0])()}
        vars(bundles["grad_comm_pgs"]).update(data)
        vars(bundles["model_comm_pgs"]).update(model)
    linear = torch.nn.Linear(1, 1, bias=False)
    ddp = DistributedDataParallel(models.config(), DistributedDataParallelConfig(), linear, **bundles)
    ddp(torch.tensor([rank + 1.0])).backward()
    ddp.finish_grad_sync()
    return linear.weight.main_grad.item()


FOREIGN = "old" if matches(">=0.15") else "new"


def test_a_group_with_the_default_members_is_accepted():
    assert patched(reduced_gradient, FOREIGN, "both", ranks=2) == [1.5, 1.5]


@pytest.mark.core(">=0.13")
def test_custom_groups_are_honoured():
    assert patched(reduced_gradient, FOREIGN, "alone", ranks=2) == [1.0, 2.0]


@pytest.mark.core("<0.13")
def test_custom_groups_are_refused_where_they_would_be_ignored():
    with pytest.raises(UnsupportedError, match=r"DistributedDataParallel\(pg_collection=.*differ: dp, dp_cp.*0\.13"):
        patched(reduced_gradient, "new", "alone", ranks=2)


def step_with_bundles():
    """The optimizer, the schedule and `finalize_model_grads`, each under the names of another release."""
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    models.initialize()
    groups = bundle_class(NEW[0]).use_mpu_process_groups()
    old = matches(">=0.15")
    for_optimizer = dict.fromkeys(("grad_comm_pgs", "model_comm_pgs") if old else ("pg_collection",), groups)
    for_step = {"grad_finalize_pgs" if old else "pg_collection": groups}
    if matches(">=0.12"):
        for_optimizer["use_gloo_process_groups"] = False
    ddp, _ = training.wrap(models.gpt())
    ddp.module.config.finalize_model_grads_func = None
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), [ddp], **for_optimizer)
    get_forward_backward_func()(
        forward_step_func=lambda data, model: (training.next_token_losses(model, next(data)), lambda x: (x.mean(), {})),
        data_iterator=iter([models.batch(1, seed=index) for index in range(4)]),
        model=[ddp],
        num_microbatches=4,
        seq_length=models.LENGTH,
        micro_batch_size=1,
        **for_step,
    )
    finalize_model_grads([ddp], **for_step)
    optimizer.step()
    return training.step(ddp, optimizer, seed=1)


def test_the_training_loop_takes_foreign_names():
    assert patched(step_with_bundles) == pytest.approx(stock(losses)[1], abs=1e-6)


def logits_with_own_layer(kind):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_layer import TransformerLayer

    class Oldest(TransformerLayer):
        def __init__(self, config, submodules, layer_number=1):
            super().__init__(config, submodules, layer_number)

    class Old(TransformerLayer):
        def __init__(self, config, submodules, layer_number=1, model_comm_pgs=None, vp_stage=None):
            super().__init__(config, submodules, layer_number, model_comm_pgs=model_comm_pgs, vp_stage=vp_stage)
            self.model_comm_pgs = model_comm_pgs

    class New(TransformerLayer):
        def __init__(self, config, submodules, layer_number=1, pg_collection=None, vp_stage=None):
            super().__init__(config, submodules, layer_number, pg_collection=pg_collection, vp_stage=vp_stage)

    if kind == "megatron":
        models.initialize()
    spec = copy.copy(get_gpt_layer_local_spec())
    spec.module = {"megatron": TransformerLayer, "oldest": Oldest, "old": Old, "new": New}[kind]
    return models.gpt(spec=spec)(**models.batch()).detach()


def own_layers_agree():
    expected = logits_with_own_layer("megatron")
    return [torch.equal(logits_with_own_layer(kind), expected) for kind in ("oldest", "old", "new")]


def test_own_layers_of_any_age():
    assert patched(own_layers_agree) == [True] * 3


def test_stock_rejects_own_layers():
    with pytest.raises(TypeError, match=r"pg_collection|model_comm_pgs"):
        stock(own_layers_agree)


def layer_on_own_groups():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import build_module

    models.initialize()
    config, widths = models.config(), []
    for name, keyword in (NEW, OLD):
        bundle = bundle_class(name).use_mpu_process_groups()
        bundle.tp = torch.distributed.group.WORLD
        layer = build_module(get_gpt_layer_local_spec(), config=config, **{keyword: bundle})
        widths.append((layer.self_attention.linear_qkv.weight.shape[0], layer.pg_collection.tp.size()))
    return widths


@pytest.mark.core(">=0.13")
def test_a_layer_is_split_over_its_own_tensor_group():
    assert patched(layer_on_own_groups, ranks=2) == [[(3 * 16 // 2, 2)] * 2] * 2


def bad_bundles():
    from megatron.core.transformer.spec_utils import build_module

    class Stageless:
        def __init__(self):
            raise AssertionError("built without its stage")

    models.initialize()
    collection = bundle_class(NEW[0])
    with pytest.raises(ValueError, match="tensor"):
        collection(tensor=None)
    with pytest.raises(UnsupportedError, match=r"Stageless.*add vp_stage"):
        build_module(Stageless, vp_stage=1)
    if matches(">=0.14"):
        with pytest.raises(UsageError, match="different bundles"):
            models.gpt(pg_collection=collection(), model_comm_pgs=collection())


def test_bad_input():
    patched(bad_bundles)
