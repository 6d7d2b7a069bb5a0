"""Keep Megatron's global `InferenceMode` in step with what a model is asked to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.inference.utils import InferenceMode

from mcompat.engine import corrected, warn_once

# On the config of a static context, until the program sets `materialize_only_last_token_logits`.
UNCHOSEN = "_mcompat_last_token_unchosen"

_stepped_out = False


def resume() -> None:
    global _stepped_out
    if _stepped_out:
        _stepped_out = False
        InferenceMode.set_active()


def follow(model: Any, context: Any, gathers_logits: bool | None) -> None:
    """The mode stays off after the pass, because recomputation runs the layers again in the backward pass."""
    global _stepped_out
    if context is not None:
        resume()
    elif InferenceMode.is_active() and (model.training or torch.is_grad_enabled() or not gathers_logits):
        _stepped_out = True
        InferenceMode.unset_active()


def _needs_mode(model: Any, context: Any) -> bool:
    has_mamba_layers = "M" in getattr(model.decoder, "layer_type_list", ())
    return bool(context.is_dynamic_batching() or model.config.flash_decode or has_mamba_layers)


def decode(forward: Callable[[], Any], model: Any, context: Any, gives_logits: bool) -> Any:
    """Run a forward pass in eval mode that has an inference context."""
    if InferenceMode.is_active():
        return forward()
    if _needs_mode(model, context):
        corrected("decode-outside-engine", "the model would ignore its inference context")
        with InferenceMode.active():
            return forward()
    # Cut afterwards: the mode would also demand gathered logits, and change their dtype.
    output, config = forward(), getattr(context, "config", None)
    if not (gives_logits and model.post_process and getattr(config, "materialize_only_last_token_logits", False)):
        return output
    if output.shape[1] == 1:
        return output
    if UNCHOSEN in vars(config):
        warn_once(
            "This StaticInferenceContext gives the logits of every position, where megatron-core 0.14 to 0.17 give "
            "only the last. Set its materialize_only_last_token_logits to get the same on every release."
        )
        return output
    corrected("decode-outside-engine", "materialize_only_last_token_logits would be ignored")
    return output[:, -1:].contiguous()
