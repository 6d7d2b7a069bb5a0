import sys

import pytest

from mcompat.versions import matches
from tests.support.examples import example
from tests.support.processes import patched, stock


def parsed():
    from megatron.training.arguments import parse_args

    sys.argv[1:] = ["--num-layers", "2"]
    return {name: repr(value) for name, value in vars(parse_args()).items()}


@pytest.mark.core(">=0.17")
def test_the_removed_argument_keeps_its_default_and_nothing_else_changes():
    published = stock(parsed)
    assert "moe_use_legacy_grouped_gemm" not in published
    renamed = {"hybrid_context_parallel": "False", "logits_load_dir": "None"} if matches(">=0.21") else {}
    assert patched(parsed) == {**published, **renamed, "moe_use_legacy_grouped_gemm": "False"}


@example("training-args-legacy-grouped-gemm training-args-wandb-run-id", "--wandb-run-id")
def with_own_flag(flag):
    from megatron.training.arguments import parse_args

    def add_flag(parser):
        parser.add_argument(flag, type=str.upper)
        return parser

    sys.argv[1:] = ["--wandb-run-id", "abc"]
    return parse_args(add_flag).wandb_run_id


@pytest.mark.core(">=0.21")
def test_a_framework_may_define_the_run_id_flag_but_no_other_of_megatrons():
    with pytest.raises(RuntimeError, match="conflicting option string: --wandb-run-id"):
        stock(with_own_flag, "--wandb-run-id")
    assert patched(with_own_flag, "--wandb-run-id") == "ABC"
    assert patched(with_own_flag, "--unrelated") == "abc"
    with pytest.raises(RuntimeError, match="conflicting option string: --num-layers"):
        patched(with_own_flag, "--num-layers")
