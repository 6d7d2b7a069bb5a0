"""A run is told, once, of the differences that touch it, and of no others."""

import argparse
import re

import pytest
import torch

import mcompat
from mcompat.doctor import job
from mcompat.versions import matches
from tests.support import models
from tests.support.builders import predicting_gpt
from tests.support.notices import said
from tests.support.processes import patched

EXPERTS = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.1, "moe_grouped_gemm": False}


def told(settings, layout, rows=0, **fields):
    mcompat.apply(**settings)
    models.initialize(**layout)
    with said() as messages:
        for _ in range(2):
            model = models.gpt(models.config(**layout, **fields))
            if rows:
                model(**models.batch(rows))
    return {re.match(r"mcompat: (\S+)", message)[1]: message for message in messages}, len(messages)


@pytest.mark.core(">=0.13,<0.17")
@pytest.mark.ci("0.13", "0.16")
def test_a_warning_says_what_differs_by_how_much_and_what_removes_it():
    layout = {"context_parallel_size": 2}
    messages, count = patched(told, {}, layout, **EXPERTS, ranks=2)[0]
    assert count == matches("<0.16")
    if count:
        assert re.search(r"balancing loss.*factor is 0\.5.*MCOMPAT_NUMERICS=0\.21", messages["router-losses-under-cp"])
        assert patched(told, {"numerics": "0.21"}, layout, **EXPERTS, ranks=2)[0] == ({}, 0)


@pytest.mark.core(">=0.16,<0.19")
def test_a_difference_that_depends_on_the_batch_is_told_at_the_first_such_call():
    fields = {**EXPERTS, "moe_router_load_balancing_type": "seq_aux_loss", "calculate_per_token_loss": True}
    assert patched(told, {}, {}, rows=1, **fields) == ({}, 0)
    messages, count = patched(told, {}, {}, rows=4, **fields)
    assert count == 1 and "factor is 0.25" in messages["sequence-loss-per-token"]


@pytest.mark.core(">=0.21")
def test_the_newest_release_is_told_of_its_own_dependence_on_the_layout():
    fields = {**EXPERTS, "moe_router_load_balancing_type": "global_aux_loss"}
    messages, _ = patched(told, {"numerics": "0.21"}, {}, **fields, ranks=2)[0]
    assert "on 0.21 too. In this job the factor is 0.5" in messages["global-loss-under-dp"]
    assert patched(told, {}, {}, **fields) == ({}, 0)


def told_of_the_tokenizer(numerics):
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    mcompat.apply(numerics=numerics)
    with said() as messages:
        NullTokenizer(8)
    return [message.split()[1] for message in messages]


@pytest.mark.core(">=0.15,<0.18")
def test_the_null_tokenizer_is_told_of_when_it_is_built():
    assert [patched(told_of_the_tokenizer, numerics) for numerics in ("none", "0.21")] == [["null-tokenizer-size"], []]


def under_a_framework_that_guards_the_count(skip):
    """Frameworks guard the division themselves. The gradients of an empty mask and of an uneven one."""
    from megatron.core.models.gpt import gpt_model
    from megatron.core.transformer import multi_token_prediction

    mcompat.apply(skip=skip)
    module = gpt_model if matches(">=0.14") else multi_token_prediction
    roll = module.roll_tensor

    def guarded(*args, **kwargs):
        rolled, count = roll(*args, **kwargs)
        return rolled, count.clamp(min=1)

    module.roll_tensor = guarded
    models.initialize()
    gradients = []
    for start in (models.LENGTH, 5):
        model, batch = predicting_gpt(2), models.batch()
        mask = (batch["position_ids"] >= start).float()
        (model(**batch, labels=batch["input_ids"], loss_mask=mask) * mask).sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.stack(gradients)


@pytest.mark.core(">=0.12,<0.17")
def test_a_correction_is_harmless_where_a_framework_made_it():
    both, theirs = (patched(under_a_framework_that_guards_the_count, skip) for skip in ((), "mtp-empty-mask"))
    assert torch.equal(both, theirs) and not both[0].any() and both[1].any()


def save_with_arguments(folder):
    from megatron.core import dist_checkpointing

    models.initialize()
    args = argparse.Namespace(
        context_parallel_size=4, num_experts=8, params_dtype=torch.bfloat16, rampup_batch_size=None
    )
    dist_checkpointing.save({"model": models.gpt().sharded_state_dict(), "args": args}, str(folder))


@pytest.mark.ci("0.11", "0.21")
def test_the_doctor_reads_a_checkpoints_config(tmp_path):
    (folder := tmp_path / "iter_0000020").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20\n")
    patched(save_with_arguments, folder)
    assert job.read([str(tmp_path)]).options == {"context_parallel_size": 4, "num_moe_experts": 8}
    (folder / "run_config.yaml").write_text("model:\n  bf16: true\n  mscale: null\noptimizer:\n  bf16: false\n")
    assert job.read([str(tmp_path)]).options == {"bf16": True}
