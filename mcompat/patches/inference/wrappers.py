"""Up to 0.16 an inference wrapper is built from an `InferenceWrapperConfig`, and from 0.17 from an inference context.

Both styles now work on every release, as do `prep_model_for_inference` with and without its tokens, `inference_params`,
`inference_context` and `StaticInferenceContext.from_config`. From 0.17 Megatron reads the old config's other fields
from the model, so a value that disagrees with the model's is refused where it would matter. The exception is
`inference_batch_times_seqlen_threshold`, which only splits a pipeline's batch and changes no result.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, add, has_parameter, lacks_parameter, mentions, wrap
from mcompat.engine.fields import Field, add_fields
from mcompat.patches._declare import backported_module, by_position, on
from mcompat.patches.inference._shared import BASE_WRAPPER, GPT_WRAPPER, STATIC_CONTEXT, TRANSLATED, WRAPPERS, only

_CONFIG_MODULE = "inference.model_inference_wrappers.inference_wrapper_config"
_CONFIG = f"{WRAPPERS}.inference_wrapper_config:InferenceWrapperConfig"
_TAKES_CONFIG = has_parameter("inference_wrapper_config")
_LACKS_CONFIG = lacks_parameter("inference_wrapper_config")


def _is_context(value: object) -> bool:
    return hasattr(value, "max_batch_size") or hasattr(value, "is_static_batching")


def accept_config(original: Function) -> Function:
    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if "inference_wrapper_config" not in kwargs and (not args or args[0] is None or _is_context(args[0])):
            original(self, model, *args, **kwargs)
            return
        from mcompat.patches.inference.impl.wrapper_config import to_context

        config, context = to_context(model, *args, **kwargs)
        original(self, model, context)
        vars(self).update({"inference_wrapper_config": config, TRANSLATED: True})

    return __init__


def accept_context(original: Function) -> Function:
    takes_context = has_parameter("inference_context")(original)

    def __init__(self: Any, model: Any, inference_wrapper_config: Any = None, *args: Any, **kwargs: Any) -> None:
        config = inference_wrapper_config
        if takes_context and config is not None and not _is_context(config):
            original(self, model, config, *args, **kwargs)
            return
        from mcompat.patches.inference.impl.wrapper_config import to_config

        context = config if _is_context(config) else args[0] if args else kwargs.pop("inference_context", None)
        if config is None or config is context:
            config = to_config(model, context)
        if takes_context:
            original(self, model, config, context, *args[1:], **kwargs)
        else:
            original(self, model, config, *args[1:], **kwargs)
        if context is not None:
            self.inference_context = context
            vars(self)[TRANSLATED] = True

    return __init__


def ignore_tokens(original: Function) -> Function:
    """Releases from 0.12 to 0.16 ignore them too: the context has its own size."""

    def prep_model_for_inference(self: Any, prompts_tokens: Any = None) -> Any:
        return original(self)

    return prep_model_for_inference


def default_tokens(original: Function) -> Function:
    def prep_model_for_inference(self: Any, prompts_tokens: Any = None) -> None:
        if prompts_tokens is not None:
            original(self, prompts_tokens)
            return
        import torch

        context = self.inference_context
        original(self, torch.empty(0, 0))  # 0.11 reads only their shape, for the cache that is replaced here
        context.reset()
        self.inference_params = context

    return prep_model_for_inference


def _context_under_old_name() -> property:
    return property(lambda self: self.inference_context, lambda self, value: setattr(self, "inference_context", value))


def _context_under_new_name() -> property:
    def read(self: Any) -> Any:
        from mcompat.patches.inference.impl.contexts import StaticInferenceContext

        if "inference_context" not in vars(self):
            self.inference_context = StaticInferenceContext.from_config(self.inference_wrapper_config)
        return vars(self)["inference_context"]

    return property(read, lambda self, context: vars(self).update(inference_context=context, inference_params=context))


def _from_config() -> Any:
    def from_config(cls: Any, config: Any) -> Any:
        return cls(config.inference_max_requests, config.inference_max_seq_length)

    return classmethod(from_config)


def _later_fields() -> list[Field]:
    return [
        Field("inference_max_requests", 8, readable=True),
        Field("inference_max_seq_length", 2560, readable=True),
        only("InferenceWrapperConfig", "nccl_all_reduce_for_prefill", False, since="0.13"),
        only("InferenceWrapperConfig", "fp8", None, since="0.14"),
        only("InferenceWrapperConfig", "moe_pad_experts_for_cuda_graph_inference", False, since="0.15"),
    ]


_OLD, _NEW, _OLDEST = on("<0.17"), on(">=0.17"), on("<0.12")
_PREPARE = f"{BASE_WRAPPER}.prep_model_for_inference"

PATCH = Patch(
    id="inference-wrapper-styles",
    symptom="AttributeError: 'StaticInferenceContext' object has no attribute 'fp32_residual_connection'",
    when=on(">=0.11"),
    actions=[
        backported_module(_CONFIG_MODULE, {"inference.wrapper_config": "InferenceWrapperConfig"}, ">=0.17"),
        add_fields(_CONFIG, _later_fields, when=on("<0.15")),
        *(
            wrap(f"{cls}.__init__", accept_config, needed=_LACKS_CONFIG, when=_NEW)
            for cls in (BASE_WRAPPER, GPT_WRAPPER)
        ),
        *(
            wrap(f"{cls}.__init__", accept_context, needed=_TAKES_CONFIG, when=_OLD)
            for cls in (BASE_WRAPPER, GPT_WRAPPER)
        ),
        wrap(_PREPARE, ignore_tokens, needed=lacks_parameter("prompts_tokens"), when=_NEW),
        wrap(_PREPARE, default_tokens, needed=mentions("InferenceParams"), when=_OLDEST),
        add(f"{BASE_WRAPPER}.inference_params", _context_under_old_name, when=_NEW),
        add(f"{BASE_WRAPPER}.inference_context", _context_under_new_name, when=_OLDEST),
        add(f"{STATIC_CONTEXT}.from_config", _from_config, when=_NEW),
    ],
    covers=[
        _CONFIG,
        *(f"{_CONFIG}.{name}" for name in ("inference_max_requests", "inference_max_seq_length")),
        *(f"{GPT_WRAPPER}.__init__({name})" for name in ("inference_wrapper_config", "inference_context")),
        f"{_PREPARE}(prompts_tokens)",
        by_position(f"{GPT_WRAPPER}.__init__", 1, "inference_wrapper_config", "inference_context"),
        by_position(f"{GPT_WRAPPER}.__init__", 1, "inference_context"),
        by_position(_PREPARE, 0, "prompts_tokens"),
    ],
)
