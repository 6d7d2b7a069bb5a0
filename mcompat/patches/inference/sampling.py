"""`SamplingParams` gained and renamed fields in most releases.

`skip_prompt_log_probs` (0.16) is the opposite of `return_prompt_top_n_logprobs`, and `serialize` (0.16) is
`serializable`; each is translated. The fields of later releases are accepted at their defaults, and any other value is
refused with the release that it needs.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, add, refuse
from mcompat.engine.fields import Field, add_fields
from mcompat.patches._declare import on
from mcompat.patches.inference._shared import INFERENCE, only

_PARAMS = f"{INFERENCE}.sampling_params:SamplingParams"
_LATER: dict[str, dict[str, Any]] = {
    "0.12": {"top_n_logprobs": 0},
    "0.13": {"return_prompt_top_n_logprobs": False},
    "0.15": {"num_tokens_total": None, "add_BOS": False},
    "0.16": {"termination_id": None, "stop_words": None},
    "0.17": {"detokenize_stop_sequence": False},
    "0.19": {"return_prompt_tokens": False},
    "0.20": {
        "stop_token_ids": None,
        "detokenize_generations": True,
        "streaming": False,
        "streaming_interval": 1,
        "do_kv_handoff": False,
        "seed": None,
    },
}


def _set_opposite(params: Any, skip: bool) -> None:
    wanted = getattr(params, "top_n_logprobs", 0) > 0 and not skip
    if "return_prompt_top_n_logprobs" in type(params).__dataclass_fields__:
        params.return_prompt_top_n_logprobs = wanted
    elif wanted:
        refuse("SamplingParams(top_n_logprobs=..., skip_prompt_log_probs=False)", since="0.13")


def _fields() -> list[Field]:
    return [
        Field("skip_prompt_log_probs", False, then=_set_opposite),
        *(
            only("SamplingParams", name, default, since=since)
            for since, fields in _LATER.items()
            for name, default in fields.items()
        ),
    ]


def _calling(method: str) -> Function:
    return lambda: lambda params: getattr(params, method)()


PATCH = Patch(
    id="sampling-params",
    symptom="TypeError: SamplingParams.__init__() got an unexpected keyword argument 'skip_prompt_log_probs'",
    when=on(">=0.11"),
    actions=[
        add_fields(_PARAMS, _fields, when=on("<0.20")),
        add(f"{_PARAMS}.serialize", _calling("serializable"), when=on(">=0.15,<0.16")),
        add(f"{_PARAMS}.serializable", _calling("serialize"), when=on(">=0.16")),
    ],
    covers=[f"{_PARAMS}(skip_prompt_log_probs)"],
    refuses=[f"{_PARAMS}({name})" for fields in _LATER.values() for name in fields],
)
