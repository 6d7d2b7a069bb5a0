"""Conditions and overrides give the same groups everywhere. Each `stock` test pins the values on the native side."""

import pytest
import torch

from mcompat import UnsupportedError, UsageError
from tests.support import models
from tests.support.processes import patched, stock

OLD, NEW = pytest.mark.core("<0.16"), pytest.mark.core(">=0.16")


def model():
    from megatron.core.distributed import DistributedDataParallelConfig

    made = torch.nn.ModuleDict({"embedding": torch.nn.Embedding(2, 2), "body": torch.nn.Linear(2, 2)})
    if torch.distributed.get_rank() == 0:
        made["head"] = torch.nn.Linear(2, 2, bias=False)
    made.embedding.weight.is_embedding_or_output_parameter = True
    made.ddp_config = DistributedDataParallelConfig()
    return made


def config(**fields):
    from megatron.core.optimizer import OptimizerConfig

    return OptimizerConfig(lr=0.1, min_lr=0.02, weight_decay=0.5, **fields)


def schedule(made, optimizer):
    """Each parameter's rate halfway through the warm-up and after the decay, and its weight decay."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    scheduler = OptimizerParamScheduler(optimizer, 0.04, 0.1, 0.02, 2, 10, "linear", 0.5, 0.5, 10, "constant")
    groups = {name: g for name, p in made.named_parameters() for g in optimizer.param_groups if p in set(g["params"])}
    scheduler.step(1)
    warm = {name: group["lr"] for name, group in groups.items()}
    scheduler.step(20)
    return {name: tuple(round(x, 6) for x in (warm[name], g["lr"], g["weight_decay"])) for name, g in groups.items()}


def build(*args, fields=None, **kwargs):
    from megatron.core.optimizer import get_megatron_optimizer

    models.initialize()
    made = model()
    return schedule(made, get_megatron_optimizer(config(**fields or {}), [made], *args, **kwargs))


def is_head(name, param):
    return "head" in name


PLAIN, SPARED = (0.07, 0.02, 0.5), (0.07, 0.02, 0.0)
DEFAULT = {"embedding.weight": PLAIN, "body.weight": PLAIN, "body.bias": SPARED, "head.weight": PLAIN}
HEAD_APART = {**DEFAULT, "body.bias": PLAIN, "head.weight": (0.14, 0.04, 0.0)}
CONDITIONS = [
    ((), {"no_weight_decay_cond": None, "scale_lr_cond": None, "lr_mult": 1.0}, DEFAULT),
    ((), {"no_weight_decay_cond": is_head, "scale_lr_cond": is_head, "lr_mult": 2.0}, HEAD_APART),
    ((is_head, is_head, 2.0), {}, HEAD_APART),
    (
        (None, is_head, 3),
        {"fields": {"decoupled_lr": 0.2}},
        {**DEFAULT, "head.weight": (0.21, 0.06, 0.5), "embedding.weight": (0.12, 0.02, 0.5)},
    ),
]


@pytest.mark.parametrize(("args", "kwargs", "expected"), CONDITIONS)
@pytest.mark.parametrize("run", [pytest.param(patched, marks=NEW), pytest.param(stock, marks=OLD)])
def test_conditions(run, args, kwargs, expected):
    assert run(build, *args, **kwargs) == expected


@pytest.mark.parametrize("run", [patched, pytest.param(stock, marks=pytest.mark.core(">=0.14,<0.16"))])
def test_embeddings_can_be_spared_weight_decay(run):
    keywords = {"default_skip_embedding_weight_decay": True, "use_gloo_process_groups": True}
    assert run(build, **keywords) == {**DEFAULT, "embedding.weight": SPARED}


def build_with_overrides(standard, positional=False, head=None, **kwargs):
    from megatron.core import optimizer
    from megatron.core.optimizer import ParamGroupOverride, ParamKey, ParamWithNamePredicate

    fields = {"decoupled_lr": 0.2}
    overrides = optimizer.get_standard_config_overrides(config(**fields)) if standard else {}
    overrides[ParamKey(name="head.*")] = head or ParamGroupOverride(max_lr=0.4, min_lr=0.01)
    is_weight = ParamWithNamePredicate("weight", lambda param, name: name in ("head.weight", "body.weight"))
    overrides[ParamKey(with_name_predicate=is_weight)] = {"start_wd": 0.3, "end_wd": 0.3, "wd_mult": 2.0}
    if positional:
        return build(overrides, True, fields=fields)
    return build(config_overrides=overrides, fields=fields, **kwargs)


@pytest.mark.parametrize("standard", [False, True])
@pytest.mark.parametrize("run", [pytest.param(patched, marks=OLD), pytest.param(stock, marks=NEW)])
def test_overrides(run, standard):
    assert run(build_with_overrides, standard, positional=standard) == {
        "embedding.weight": (0.12, 0.02, 0.5) if standard else PLAIN,
        "body.weight": (0.07, 0.02, 0.6),
        "body.bias": SPARED if standard else PLAIN,
        "head.weight": (0.22, 0.01, 0.6),
    }


@pytest.mark.parametrize("keyword", [pytest.param("lr_mult", marks=NEW), pytest.param("config_overrides", marks=OLD)])
def test_stock_rejects_the_other_keywords(keyword):
    with pytest.raises(TypeError, match=keyword):
        stock(build, **{keyword: None})


def test_conditions_and_overrides_together_are_an_error():
    with pytest.raises(UsageError, match="not both"):
        patched(build_with_overrides, True, no_weight_decay_cond=is_head)


@OLD
@pytest.mark.parametrize(
    ("head", "error"),
    [({"lr_mult": 2.0}, UnsupportedError), ({"wd_mult": 3.0}, ValueError), ({"optimizer": "sgd"}, ValueError)],
)
def test_overrides_that_cannot_be_honoured(head, error):
    with pytest.raises(error, match=next(iter(head))):
        patched(build_with_overrides, True, head=head)


def overrides_through_foreign_groups():
    from megatron.core import optimizer

    def own_groups(chunks, *args, **kwargs):
        return [{"params": list(chunks[0].parameters()), "is_expert_parallel": False}]

    optimizer._get_param_groups = own_groups
    build_with_overrides(True)


@OLD
def test_overrides_are_refused_if_a_framework_has_replaced_the_grouping():
    with pytest.raises(UnsupportedError, match="replaced _get_param_groups"):
        patched(overrides_through_foreign_groups)


def private_groups():
    from megatron.core.optimizer import ParamKey, _get_param_groups, _get_param_groups_and_buffers

    made, head = model(), {ParamKey(name="head.*"): {"wd_mult": 0.0}}
    results = [
        _get_param_groups([made], is_head, None, 1.0, 0.1, 0.02, None, None),
        _get_param_groups([made], config(), head),
        _get_param_groups_and_buffers([made], 0, config(), is_head, None, 1.0, lambda group: True, "none")[0],
        _get_param_groups_and_buffers([made], 0, config(), head, lambda group: True, "none")[0],
    ]
    return [sorted((g["wd_mult"], g["max_lr"], len(g["params"])) for g in groups) for groups in results]


def test_the_private_functions_take_both_forms_and_keep_the_ranks_in_step():
    from mcompat.versions import matches

    first, second = patched(private_groups, ranks=2)
    assert first == [[(0.0, 0.1, 1), (1.0, 0.1, 3)]] * 4
    empty = [(0.0, 0.1, 0)] if matches(">=0.14") else []  # only later releases give every rank every group
    assert second == [[*empty, (1.0, 0.1, 3)]] * 4


def rate_of_a_frameworks_own_group():
    made = model()
    groups = [{"params": list(made.parameters()), "lr_mult": 2.0}]
    return schedule(made, torch.optim.SGD(groups, lr=0.1))["head.weight"]


@NEW
def test_a_multiplier_that_nobody_asked_for_stays_ignored():
    assert patched(rate_of_a_frameworks_own_group) == PLAIN


def config_classes():
    import pickle

    from megatron.core.optimizer import AdamOptimizerConfig, OptimizerConfig, SGDOptimizerConfig

    made = pickle.loads(pickle.dumps(AdamOptimizerConfig(lr=0.1, muon_momentum=0.9)))
    return made.optimizer, made.lr, isinstance(made, OptimizerConfig), SGDOptimizerConfig().optimizer


@pytest.mark.core("<0.18")
def test_config_classes():
    assert patched(config_classes) == ("adam", 0.1, True, "sgd")


@OLD
def test_a_group_map_cannot_be_dumped():
    with pytest.raises(UnsupportedError, match=r"0\.16 or later"):
        patched(build, dump_param_to_param_group_map="map")
