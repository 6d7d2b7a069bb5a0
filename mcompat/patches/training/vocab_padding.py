"""From 0.21, `vocab_size_with_padding` takes two numbers where it took the parsed arguments that hold them.

The old call works again: the divisor and the tensor-parallel size are read from the arguments. It can go when
frameworks pass the numbers.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches._declare import by_position

TARGET = "megatron.core.tokenizers.utils.build_tokenizer:vocab_size_with_padding"


def accept_arguments(original: Function) -> Function:
    def from_arguments(orig_vocab_size: int, args: Any, logging_enabled: bool = True) -> Any:
        divisor, ranks = args.make_vocab_size_divisible_by, args.tensor_model_parallel_size
        return original(orig_vocab_size, divisor, ranks, logging_enabled)

    def vocab_size_with_padding(*args: Any, **kwargs: Any) -> Any:
        is_old_call = "args" in kwargs or (len(args) > 1 and hasattr(args[1], "make_vocab_size_divisible_by"))
        return (from_arguments if is_old_call else original)(*args, **kwargs)

    return vocab_size_with_padding


PATCH = Patch(
    id="vocab-padding-args",
    symptom="TypeError: vocab_size_with_padding() missing 1 required positional argument: 'tensor_model_parallel_size'",
    when={"megatron-core": ">=0.21"},
    actions=[wrap(TARGET, accept_arguments, needed=has_parameter("tensor_model_parallel_size"))],
    covers=[
        f"{TARGET}(args)",
        by_position(TARGET, 1, "args", "logging_enabled"),
    ],
)
