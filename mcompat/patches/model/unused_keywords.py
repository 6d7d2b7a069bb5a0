"""`GPTModel.forward` and `_postprocess` have keywords that exist in some releases only.

They are `is_spec_decode` (0.17), `output_processor` and `output_processor_context` (from 0.18), `mtp_input_mask`
(from 0.20) and, on `_postprocess`, `padding_mask` (from 0.18). Where one is missing, None is accepted and any other
value is refused. They stay out of the signature, because frameworks look there to decide whether to use them.
The patch can go when callers stop passing None.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, signature_of, wrap

MODEL = "megatron.core.models.gpt.gpt_model:GPTModel"

Releases = Mapping[str, tuple[str, str | None]]  # keyword: its first and last release

FORWARD: Releases = {
    "is_spec_decode": ("0.17", "0.17"),
    "output_processor": ("0.18", None),
    "output_processor_context": ("0.18", None),
    "mtp_input_mask": ("0.20", None),
}
POSTPROCESS: Releases = {**FORWARD, "padding_mask": ("0.18", None)}


def accept_none(releases: Releases) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        missing = releases.keys() - signature_of(original).parameters.keys()

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            for name in missing:
                if kwargs.pop(name, None) is not None:
                    since, until = releases[name]
                    refuse(f"GPTModel.{original.__name__}({name}=...)", since=since, until=until)
            return original(self, *args, **kwargs)

        return method

    return make


PATCH = Patch(
    id="forward-unused-keywords",
    symptom="TypeError: GPTModel.forward() got an unexpected keyword argument 'output_processor'",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"{MODEL}.forward", accept_none(FORWARD), needed=lacks_parameter(*FORWARD)),
        wrap(
            f"{MODEL}._postprocess",
            accept_none(POSTPROCESS),
            needed=lacks_parameter(*POSTPROCESS),
            when={"megatron-core": ">=0.13"},
        ),
    ],
    refuses=[
        *(f"{MODEL}.forward({keyword})" for keyword in FORWARD),
        *(f"{MODEL}._postprocess({keyword})" for keyword in POSTPROCESS),
    ],
)
