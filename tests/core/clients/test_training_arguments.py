import sys

import pytest

from tests.support.processes import patched, stock


def parsed():
    from megatron.training.arguments import parse_args

    sys.argv[1:] = ["--num-layers", "2"]
    return {name: repr(value) for name, value in vars(parse_args()).items()}


@pytest.mark.core(">=0.17")
def test_the_removed_argument_keeps_its_default_and_nothing_else_changes():
    published = stock(parsed)
    assert "moe_use_legacy_grouped_gemm" not in published
    assert patched(parsed) == {**published, "moe_use_legacy_grouped_gemm": "False"}
