"""One program drives `StaticInferenceEngine` on every release.

From 0.16 the class hands its work to the dynamic engine, which needs flash-attn, takes 40 GB and returns other objects,
unless it is given `legacy=True`. That is now the default if flash-attn is absent or the wrapper was built in another
release's style; a sampling option that only the dynamic engine reads is then refused. Before 0.16, `legacy` and
`buffer_size_gb` are accepted: they choose an implementation, not a result.

From 0.17 `num_tokens_to_generate` has no default; with an `InferenceWrapperConfig` it is 30, as it was. On 0.11
`max_batch_size` is optional, `sampling_params` names a request's parameters, and a wrapper that was given a context
gets one prompt log-probability fewer than the prompt has tokens, as on later releases.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, add, has_parameter, lacks_parameter, mentions, refuse, wrap
from mcompat.engine.fields import Field, add_fields, given
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument
from mcompat.patches.inference._shared import INFERENCE, STATIC_ENGINE, TRANSLATED, no_flash_attn

_FIRST_ENGINE = f"{INFERENCE}.engines.mcore_engine:MCoreEngine"
_CHOSEN_BY_US = "_mcompat_chose_legacy"
_DYNAMIC_ONLY = ("num_tokens_total", "add_BOS", "stop_words", "stop_token_ids", "streaming", "do_kv_handoff")
_OLD_LENGTH = 30


def prefer_legacy(original: Function) -> Function:
    controller, legacy = Argument(original, "text_generation_controller"), Argument(original, "legacy")

    def __init__(*args: Any, **kwargs: Any) -> None:
        wrapper = getattr(controller.get(args, kwargs), "inference_wrapped_model", None)
        if legacy.get(args, kwargs) is None and (hasattr(wrapper, TRANSLATED) or no_flash_attn(None)):
            args = legacy.set(args, kwargs, True)
            vars(args[0])[_CHOSEN_BY_US] = True
        original(*args, **kwargs)

    return __init__


def _for_legacy(engine: Any, params: Any) -> Any:
    if params.num_tokens_to_generate is None and hasattr(engine.controller.inference_wrapped_model, TRANSLATED):
        params = copy.copy(params)
        params.num_tokens_to_generate = _OLD_LENGTH
    if hasattr(engine, _CHOSEN_BY_US):
        ignored = [name for name in _DYNAMIC_ONLY if getattr(params, name, None)]
        if params.termination_id not in (None, engine.controller.tokenizer.eod):
            ignored.append("termination_id")
        if params.num_tokens_to_generate is None:
            ignored.append("num_tokens_to_generate")
        if ignored:
            refuse(
                f"SamplingParams({ignored[0]}={getattr(params, ignored[0])!r}) with the static engine",
                why="only the dynamic engine reads it; build the engine with legacy=False",
            )
    return params


def check_sampling(original: Function) -> Function:
    sampling, requests = Argument(original, "sampling_params"), Argument(original, "inference_requests")
    old_name = Argument(original, "common_inference_params")

    def generate(*args: Any, **kwargs: Any) -> Any:
        engine = args[0]
        if not engine.legacy:
            engine.controller.inference_wrapped_model.model.eval()  # as the legacy engine does
            return original(*args, **kwargs)
        for argument in (sampling, old_name):
            if (params := argument.get(args, kwargs)) is not None:
                args = argument.set(args, kwargs, _for_legacy(engine, params))
        for request in requests.get(args, kwargs) or ():
            request.sampling_params = _for_legacy(engine, request.sampling_params)
        return original(*args, **kwargs)

    return generate


def accept_choice(original: Function) -> Function:
    def __init__(*args: Any, legacy: bool = False, buffer_size_gb: float | None = None, **kwargs: Any) -> None:
        original(*args, **kwargs)

    return __init__


def default_batch_size(original: Function) -> Function:
    def __init__(
        self: Any, text_generation_controller: Any, max_batch_size: Any = None, random_seed: Any = None
    ) -> None:
        if max_batch_size is None:
            wrapper = text_generation_controller.inference_wrapped_model
            max_batch_size = wrapper.inference_wrapper_config.inference_max_requests
        original(self, text_generation_controller, max_batch_size, random_seed)

    return __init__


def accept_sampling_params(original: Function) -> Function:
    def add_request(*args: Any, sampling_params: Any = None, **kwargs: Any) -> Any:
        if sampling_params is not None:
            kwargs["inference_parameters"] = sampling_params
        return original(*args, **kwargs)

    return add_request


def drop_first_generated(original: Function) -> Function:
    """0.11 ends the prompt's log-probabilities with that of the first generated token."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        requests = original(self, *args, **kwargs)
        wrapper = self.text_generation_controller.inference_wrapped_model
        if hasattr(wrapper, TRANSLATED) or given(wrapper.inference_wrapper_config, "inference_max_seq_length"):
            for request in requests:
                if request.prompt_log_probs is not None:
                    request.prompt_log_probs = request.prompt_log_probs[: len(request.prompt_tokens) - 1]
        return requests

    return generate


class _OtherName:
    """Not a property, so that a subclass can still keep an attribute of this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, engine: Any, owner: type) -> Any:
        return self if engine is None else getattr(engine, self.name)


_OLDEST, _SWITCHING = on("<0.12"), on(">=0.16")
_LACKS_CHOICE = lacks_parameter("legacy")

PATCH = Patch(
    id="static-engine-styles",
    symptom="TypeError: StaticInferenceEngine.__init__() got an unexpected keyword argument 'legacy'",
    when=on(">=0.11"),
    actions=[
        wrap(f"{STATIC_ENGINE}.__init__", prefer_legacy, needed=has_parameter("legacy"), when=_SWITCHING),
        wrap(f"{STATIC_ENGINE}.generate", check_sampling, needed=mentions("legacy"), when=_SWITCHING),
        wrap(f"{STATIC_ENGINE}.__init__", accept_choice, needed=_LACKS_CHOICE, when=on(">=0.12,<0.16")),
        add(f"{STATIC_ENGINE}.text_generation_controller", lambda: _OtherName("controller"), when=on(">=0.15")),
        add(f"{STATIC_ENGINE}.controller", lambda: _OtherName("text_generation_controller"), when=on(">=0.12,<0.15")),
        add(f"{_FIRST_ENGINE}.controller", lambda: _OtherName("text_generation_controller"), when=_OLDEST),
        wrap(f"{_FIRST_ENGINE}.__init__", default_batch_size, needed=_LACKS_CHOICE, when=_OLDEST),
        wrap(f"{_FIRST_ENGINE}.__init__", accept_choice, needed=_LACKS_CHOICE, when=_OLDEST),
        wrap(
            f"{_FIRST_ENGINE}.add_request",
            accept_sampling_params,
            needed=lacks_parameter("sampling_params"),
            when=_OLDEST,
        ),
        wrap(f"{_FIRST_ENGINE}.generate", drop_first_generated, needed=mentions("inference_parameters"), when=_OLDEST),
        add_fields(
            f"{INFERENCE}.inference_request:InferenceRequest",
            lambda: [Field("sampling_params", same_as="inference_parameters", readable=True)],
            when=_OLDEST,
        ),
    ],
    covers=[f"{STATIC_ENGINE}.__init__({name})" for name in ("legacy", "buffer_size_gb")],
)
