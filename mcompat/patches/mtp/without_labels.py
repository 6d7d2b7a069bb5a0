"""On 0.12 to 0.16 a model with multi-token prediction cannot be called without labels, as RL trainers call it.

0.16 also takes `mtp_num_layers=0` to mean that the feature is on. Without labels the model returns the main head's
logits and adds no prediction loss, as 0.17 does.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, signature_of, wrap


def skip_block(original: Function) -> Function:
    """0.12 and 0.13 compute the loss in the block, which returns the main hidden states."""
    signature = signature_of(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None and (call := signature.bind(*args, **kwargs).arguments).get("labels") is None:
            return call["hidden_states"]
        return original(*args, **kwargs)

    return forward


@contextlib.contextmanager
def without_prediction_loss(model: Any) -> Iterator[None]:
    """0.14 and 0.15 ask the model whether to compute it, and 0.16 the config."""
    before = {"config": model.config, "mtp_process": model.mtp_process}
    config = copy.copy(model.config)
    config.mtp_num_layers = None
    vars(model).update(config=config, mtp_process=False)
    try:
        yield
    finally:
        vars(model).update(before)


def arrives_stacked(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether the block has already run: earlier in this stage's schedule, or on a stage of its own."""
    elsewhere = model.mtp_process or getattr(model.config, "mtp_standalone", False)
    return bool(elsewhere) and not arguments.get("mtp_in_postprocess")


def keep_main_states(original: Function) -> Function:
    signature = signature_of(original)

    def _postprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.mtp_num_layers is None or not self.post_process or kwargs.get("labels") is not None:
            return original(self, *args, **kwargs)
        call = signature.bind(self, *args, **kwargs)
        if call.arguments.get("labels") is not None:
            return original(self, *args, **kwargs)
        import torch

        parts = 1 + self.config.mtp_num_layers  # the block appends each depth's states to the main ones
        with contextlib.ExitStack() as stack:
            if call.arguments.get("mtp_in_postprocess") and torch.is_grad_enabled():
                # The block still runs, since overlapped gradient reduction waits for every parameter.
                stack.enter_context(self.mtp.register_forward_hook(lambda _, __, states: states.chunk(parts)[0]))
            else:
                stacked = arrives_stacked(self, call.arguments)
                call.arguments["hidden_states"] = call.arguments["hidden_states"].chunk(parts if stacked else 1)[0]
                call.arguments["mtp_in_postprocess"] = False
            stack.enter_context(without_prediction_loss(self))
            return original(*call.args, **call.kwargs)

    return _postprocess


PATCH = Patch(
    id="mtp-without-labels",
    symptom="AttributeError: 'NoneType' object has no attribute 'clone', in GPTModel._postprocess",
    when={"megatron-core": ">=0.12,<0.17"},
    actions=[
        wrap(
            "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionBlock.forward",
            skip_block,
            needed=has_parameter("labels"),
            when={"megatron-core": "<0.14"},
        ),
        wrap(
            "megatron.core.models.gpt.gpt_model:GPTModel._postprocess",
            keep_main_states,
            needed=mentions("clone"),
            when={"megatron-core": ">=0.14"},
        ),
    ],
)
