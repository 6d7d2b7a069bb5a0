from argparse import Namespace

import pytest

from tests.support.examples import example
from tests.support.processes import patched, stock

ARGUMENTS = Namespace(make_vocab_size_divisible_by=128, tensor_model_parallel_size=2, rank=0)


@example("vocab-padding-args", ARGUMENTS)
def pad(*args, **kwargs):
    from megatron.core.tokenizers.utils.build_tokenizer import vocab_size_with_padding

    return vocab_size_with_padding(300, *args, **kwargs)


@pytest.mark.core(">=0.17")
def test_the_parsed_arguments_give_the_next_multiple_of_256():
    assert patched(pad, ARGUMENTS) == patched(pad, ARGUMENTS, False) == patched(pad, args=ARGUMENTS) == 512


@pytest.mark.core(">=0.21")
def test_only_the_new_call_works_without_the_patch():
    assert patched(pad, 128, 1) == stock(pad, 128, 1) == 384
    with pytest.raises(TypeError, match="tensor_model_parallel_size"):
        stock(pad, ARGUMENTS)
