import pytest

import mcompat
from mcompat.versions import matches
from tests.support.examples import example
from tests.support.processes import patched

pytestmark = pytest.mark.core(">=0.15")


@example("null-tokenizer-size", core=">=0.15")
def size_and_end():
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    tokenizer = NullTokenizer(vocab_size="64")
    return tokenizer.vocab_size, tokenizer.eod


def aligned():
    mcompat.apply(numerics="0.21")
    return size_and_end()


def test_every_release_counts_as_the_newest_does_only_when_asked():
    assert patched(aligned) == (64, 63)
    assert patched(size_and_end) == ((64, 63) if matches(">=0.18") else (65, 64))
