"""From 0.18 a model asks one global flag, `InferenceMode`, whether it is generating. Engines set it and leave it set.

Up to 0.17 it asked whether it had an inference context and was in eval mode. Both patches restore that answer where the
flag's is wrong. They can go when the flag follows the call.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Journal, Patch, custom, has_parameter, mentions, wrap
from mcompat.engine.actions import install_wrapper
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument
from mcompat.patches.inference._shared import BASE_WRAPPER, INFERENCE, STATIC_CONTEXT

_MODELS = ("megatron.core.models.gpt.gpt_model:GPTModel", "megatron.core.models.hybrid.hybrid_model:HybridModel")
_FLAG = "materialize_only_last_token_logits"


def _context_of(original: Function) -> Function:
    context = Argument(original, "inference_context")
    return lambda args, kwargs: context.get(args, kwargs) or kwargs.get("inference_params")


def step_out_to_train(original: Function) -> Function:
    context_of, gather = _context_of(original), Argument(original, "runtime_gather_output")

    def forward(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.inference.impl import mode

        mode.follow(args[0], context_of(args, kwargs), gather.get(args, kwargs))
        return original(*args, **kwargs)

    return forward


def step_back_in(original: Function) -> Function:
    """CUDA graphs read the flag before the model's `forward` is reached."""

    def run_one_forward_step(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.inference.impl import mode

        mode.resume()
        return original(*args, **kwargs)

    return run_one_forward_step


def honour_context(original: Function) -> Function:
    context_of, labels = _context_of(original), Argument(original, "labels")

    def forward(*args: Any, **kwargs: Any) -> Any:
        context = context_of(args, kwargs)
        if context is None or args[0].training:
            return original(*args, **kwargs)
        from mcompat.patches.inference.impl import mode

        gives_logits = labels.get(args, kwargs) is None and kwargs.get("output_processor") is None
        return mode.decode(lambda: original(*args, **kwargs), args[0], context, gives_logits)

    return forward


def mark_default(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from mcompat.patches.inference.impl.mode import UNCHOSEN

        original(self, *args, **kwargs)
        vars(self.config)[UNCHOSEN] = True

    return __init__


def notice_choice(original: Function) -> Function:
    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == _FLAG:
            from mcompat.patches.inference.impl.mode import UNCHOSEN

            vars(self).pop(UNCHOSEN, None)
        original(self, name, value)

    return __setattr__


def _wrap_models(make: Function) -> list[Action]:
    def install(model: type, journal: Journal) -> None:
        install_wrapper(journal, model, "forward", make)

    def reads_flag(model: Any) -> bool:
        return mentions("InferenceMode")(getattr(model, "_postprocess", model.forward))

    return [custom(model, install, needed=reads_flag) for model in _MODELS]


PATCHES = [
    Patch(
        id="decode-outside-engine",
        symptom="A hand-written decode loop gets the logits of every position, and picks the wrong token",
        doc="""From 0.18 a model ignores most of its inference context unless an engine has set the global
        `InferenceMode`. A static context whose `materialize_only_last_token_logits` was set gives the last position
        again. A dynamic context, `flash_decode` (which would skip the rotary embedding) and Mamba layers (which would
        keep no state) run with the mode on. A static context that was left at its default keeps giving every position,
        with a warning. It can go when the model reads its context again.""",
        when=on(">=0.18"),
        kind="correction",
        actions=[
            *_wrap_models(honour_context),
            wrap(f"{STATIC_CONTEXT}.__init__", mark_default, needed=mentions("InferenceConfig")),
            custom(
                f"{INFERENCE}.config:InferenceConfig",
                lambda config_class, journal: install_wrapper(journal, config_class, "__setattr__", notice_choice),
                needed=lambda config_class: _FLAG in config_class.__dataclass_fields__,
            ),
        ],
    ),
    Patch(
        id="train-after-generate",
        symptom="AssertionError: Inference must always gather TP logits",
        doc="""From 0.18 building an engine sets the global `InferenceMode`, and the static engine never clears it. A
        forward pass now does, if it has no inference context and is in training mode, records gradients or does
        not gather its logits. The next pass with a context sets it again. It can go when engines set the mode only
        while they run.""",
        when=on(">=0.18"),
        actions=[
            *_wrap_models(step_out_to_train),
            wrap(f"{BASE_WRAPPER}.run_one_forward_step", step_back_in, needed=has_parameter("inference_input")),
        ],
    ),
]
