"""Fields that only some releases have, on the real config classes."""

import dataclasses
import pickle

import pytest
import torch

import mcompat
from mcompat import UnsupportedError
from mcompat.engine.actions import load
from mcompat.patches.attention import packed_seq_fields
from mcompat.patches.config import neutral_values, transformer_fields
from mcompat.patches.config.neutral_fields import is_among
from mcompat.patches.config.neutral_values import Inert, OneOf
from mcompat.patches.distributed import ddp_fields
from mcompat.patches.optimizer import fields as optimizer_fields
from mcompat.versions import installed, matches
from tests.support import models
from tests.support.processes import patched, stock

CONFIG, MLA = transformer_fields.CONFIG, transformer_fields.MLA
OPTIMIZER, DDP, PACKED = optimizer_fields.CONFIG, ddp_fields.CONFIG, packed_seq_fields.PARAMS
TABLES = {
    **transformer_fields.TABLES,
    OPTIMIZER: neutral_values.OPTIMIZER,
    DDP: neutral_values.DDP,
    PACKED: neutral_values.PACKED_SEQ,
}
SHAPE = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4}


def make(target, **fields):
    return load(target)(**(SHAPE if target in (CONFIG, MLA) else {}), **fields)


def entries(target):
    """Each name, whether the table says that this release has it, and its neutral values."""
    for (since, until), table in TABLES[target].items():
        native = matches(f">={since or 0},<={until or 99}.99")
        for name, entry in table.items():
            values = (
                entry.values if isinstance(entry, OneOf) else [entry.default if isinstance(entry, Inert) else entry]
            )
            yield name, native, values, isinstance(entry, Inert)


def disagreements_with_the_tables():
    wrong = []
    for target in TABLES:
        own = {field.name: field for field in dataclasses.fields(load(target))}
        for name, native, values, inert in entries(target):
            if native != (name in own):
                wrong.append((name, "range"))
            elif native and not inert:
                field = own[name]
                if not is_among(field.default_factory() if callable(field.default_factory) else field.default, values):
                    wrong.append((name, "default"))
    return wrong


def test_the_tables_match_the_release():
    assert stock(disagreements_with_the_tables) == []


def lost_in_copies():
    lost = []
    for target in TABLES:
        family = [transformer_fields.BASE, CONFIG, MLA]
        sources = family[: family.index(target) + 1] if target in family else [target]
        foreign = {name: values[0] for t in sources for name, native, values, _ in entries(t) if not native}
        made = make(target, **foreign)
        copies = [dataclasses.asdict(c) for c in (made, dataclasses.replace(made), pickle.loads(pickle.dumps(made)))]
        lost += [name for name in foreign for state in copies if state.get(name, "lost") != foreign[name]]
    return lost


def test_every_foreign_field_is_taken_at_its_neutral_value_and_survives_copying():
    assert patched(lost_in_copies) == []


def accepted_nonsense():
    accepted = []
    for target in TABLES:
        for name, native, _, inert in entries(target):
            if not (native or inert or hasattr(load(target), name) or name == "moe_flex_dispatcher_num_sms"):
                try:
                    make(target, **{name: 12345})
                    accepted.append(name)
                except UnsupportedError as error:
                    assert f"{name}=12345 is not supported on megatron-core {installed().version}" in str(error)
    return accepted


def test_any_other_value_is_refused():
    assert patched(accepted_nonsense) == []


def advertised():
    import inspect

    classes = [load(target) for target in TABLES]
    names = [([f.name for f in dataclasses.fields(c)], list(inspect.signature(c).parameters)) for c in classes]
    return names, sorted(vars(make(MLA))), hasattr(make(CONFIG), "moe_enable_routing_replay")


def test_frameworks_that_inspect_the_classes_see_the_release_as_it_is():
    assert patched(advertised) == stock(advertised)


def read(target, name, **fields):
    return getattr(make(target, **fields), name)


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        pytest.param(CONFIG, "softmax_type", "vanilla", marks=pytest.mark.core("<0.15")),
        pytest.param(CONFIG, "async_tensor_model_parallel_allreduce", True, marks=pytest.mark.core(">=0.17")),
        pytest.param(MLA, "max_position_embeddings", 8192, marks=pytest.mark.core(">=0.14")),
        pytest.param(OPTIMIZER, "muon_nesterov", True, marks=pytest.mark.core("<0.18")),
        pytest.param(PACKED, "cp_group", None, marks=pytest.mark.core("<0.16")),
    ],
)
def test_stock_rejects_what_the_patches_take(target, name, value):
    with pytest.raises(TypeError, match=name):
        stock(read, target, name, **{name: value})
    assert patched(read, target, name, **{name: value}) == value


@pytest.mark.parametrize(
    ("target", "given", "native", "value"),
    [
        pytest.param(OPTIMIZER, "muon_nesterov", "muon_use_nesterov", True, marks=pytest.mark.core(">=0.16,<0.18")),
        pytest.param(OPTIMIZER, "muon_use_nesterov", "muon_nesterov", True, marks=pytest.mark.core(">=0.18")),
        pytest.param(
            CONFIG, "moe_flex_dispatcher_num_sms", "moe_deepep_num_sms", 8, marks=pytest.mark.core(">=0.13,<0.19")
        ),
        pytest.param(
            DDP,
            "keep_fp8_transpose_cache",
            "keep_fp8_transpose_cache_when_using_custom_fsdp",
            True,
            marks=pytest.mark.core(">=0.12,<0.14"),
        ),
    ],
)
def test_a_renamed_field_sets_the_one_that_the_release_reads(target, given, native, value):
    assert patched(read, target, native, **{given: value}) == value


YARN = "original_max_position_embeddings" if matches(">=0.14") else "max_position_embeddings"


def yarn_lengths():
    """Built the ways that frameworks build them."""
    cls = load(MLA)
    provider = dataclasses.make_dataclass("Provider", [("extra", int, 0)], bases=(cls,))
    lengths = []
    for name in ("max_position_embeddings", "original_max_position_embeddings"):
        made = cls(**SHAPE, **{name: 8192} if hasattr(cls, name) else {})
        configs = [made, dataclasses.replace(made), pickle.loads(pickle.dumps(made)), provider(**SHAPE, **{name: 8192})]
        configs += [dataclasses.replace(cls(**SHAPE, **{YARN: 100}), **{name: 8192})]
        lengths += [vars(config)[YARN] for config in configs]
    return [*lengths, vars(make(MLA, max_position_embeddings=163840, original_max_position_embeddings=8192))[YARN]]


def test_yarn_gets_its_length_under_either_name():
    assert patched(yarn_lengths) == [8192] * 11


def yarn_lengths_beside_a_context_length():
    cls, arguments = load(MLA), {**SHAPE, "max_position_embeddings": 163840}
    copied = cls(**{f.name: arguments[f.name] for f in dataclasses.fields(cls) if f.name in arguments})
    declared = dataclasses.make_dataclass("Provider", [("max_position_embeddings", int, 0)], bases=(cls,))(**arguments)
    assigned = cls(**SHAPE)
    assigned.max_position_embeddings = 163840
    return [config.original_max_position_embeddings for config in (copied, declared, assigned)]


@pytest.mark.core(">=0.14")
def test_a_context_length_of_the_same_name_does_not_reach_yarn():
    assert patched(yarn_lengths_beside_a_context_length) == [4096] * 3


def assign_prediction_layers(count):
    config = make(CONFIG)
    before, config.mtp_num_layers = config.mtp_num_layers, count
    return before, config.mtp_num_layers


@pytest.mark.core("<0.12")
def test_a_field_that_can_be_read_is_checked_when_assigned():
    assert patched(assign_prediction_layers, 0) == (None, 0)
    with pytest.raises(UnsupportedError, match=r"mtp_num_layers=1 .* 0\.12 or later"):
        patched(assign_prediction_layers, 1)


def reduces_in_bf16():
    make(CONFIG, bf16=True, disable_bf16_reduced_precision_matmul=True)
    return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.core("<0.13")
def test_reduced_precision_can_be_turned_off():
    assert patched(reduces_in_bf16) is False


def packed_with(own_group, size):
    from megatron.core import parallel_state

    models.initialize(context_parallel_size=2)
    alone = [torch.distributed.new_group([rank]) for rank in range(2)][torch.distributed.get_rank()]
    group = alone if own_group else parallel_state.get_context_parallel_group()
    return dataclasses.replace(make(PACKED, cp_group=group, local_cp_size=size), qkv_format="thd").cp_group is group


@pytest.mark.core("<0.16")
def test_packed_sequences_take_only_the_global_context_parallel_group():
    assert patched(packed_with, False, 2, ranks=2) == [True, True]
    for own_group, size, named in [(True, None, "cp_group"), (False, 1, "local_cp_size")]:
        with pytest.raises(UnsupportedError, match=named):
            patched(packed_with, own_group, size, ranks=2)


def initial_weights(pickled):
    config = pickle.loads(pickle.dumps(make(CONFIG))) if pickled else make(CONFIG)
    torch.manual_seed(0)
    return torch.stack([method(torch.empty(4)) for method in (config.init_method, config.output_layer_init_method)])


@pytest.mark.core("<0.12")
def test_a_pickled_config_draws_the_same_weights():
    with pytest.raises(AttributeError, match="local object"):
        stock(initial_weights, pickled=True)
    assert torch.equal(patched(initial_weights, pickled=True), stock(initial_weights, pickled=False))


def initialiser_of_another_patcher():
    from megatron.core import utils

    utils.init_method_normal = lambda sigma: torch.nn.init.ones_
    mcompat.apply()
    return utils.init_method_normal(0.02) is torch.nn.init.ones_


@pytest.mark.core("<0.12")
def test_another_patchers_initialiser_is_left_alone():
    assert patched(initialiser_of_another_patcher)
