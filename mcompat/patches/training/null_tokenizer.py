"""From 0.18 `NullTokenizer(N)` has N tokens and ends a document with N-1. Before, it has N+1 and ends one with N.

A run that resumes across that line gets another embedding size or other document ends, with no error. This patch gives
the earlier releases, and the tokenizer in their checkouts' `megatron.training`, the later meaning. megatron-bridge 0.3
and 0.4 subtract one themselves, so with the patch they get N-1 tokens, as they do on core 0.18.

It can go when 0.18 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Patch, mentions, wrap
from mcompat.patches._declare import on


def count_the_end_token(original: Function) -> Function:
    def __init__(self: Any, vocab_size: Any) -> None:
        original(self, int(vocab_size) - 1)

    return __init__


def _align(tokenizer: str, range_: str) -> Action:
    needed = mentions("_vocab_size_without_eod")
    return wrap(f"{tokenizer}.__init__", count_the_end_token, needed=needed, when=on(range_))


PATCH = Patch(
    id="null-tokenizer-size",
    symptom="With NullTokenizer, the vocabulary and the end-of-document token are one larger than from 0.18",
    when=on(">=0.11,<0.18"),
    opt_in=True,
    kind="alignment",
    actions=[
        _align("megatron.core.tokenizers.text.libraries.null_tokenizer:NullTokenizer", ">=0.15"),
        _align("megatron.training.tokenizer.tokenizer:_NullTokenizer", "<0.17"),
    ],
)
