"""Gemma 2, Gemma 3 and gpt-oss get the sliding windows that transformers gives them.

Before megatron-bridge 0.4 each window is one token too wide, and gpt-oss's is 128 whatever the config says. Before 0.6
Gemma 2 has its window on the wrong half of the layers, has none if it is called without a mask, and otherwise drops
that mask. Sequences that fit in the window keep their results.

It can go when 0.6 is the oldest release.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from mcompat.engine import Action, Function, Patch, corrected, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument
from mcompat.patches.bridges._targets import MODELS, megatron_bridge

_GEMMA2 = f"{MODELS}.gemma.gemma2_provider"
_TOO_WIDE = "the sliding window would not have the config's width, which matters in sequences longer than that"


def count_own_token(original: Function) -> Function:
    def provider_bridge(self: Any, hf_pretrained: Any, *args: Any, **kwargs: Any) -> Any:
        provider = original(self, hf_pretrained, *args, **kwargs)
        provider.window_size = (hf_pretrained.config.sliding_window - 1, 0)
        corrected(PATCH.id, _TOO_WIDE)
        return provider

    return provider_bridge


def narrow_by_one(original: Function) -> Function:
    configuration = Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        config = copy.copy(configuration.get(args, kwargs))
        config.window_size -= 1
        corrected(PATCH.id, _TOO_WIDE)
        original(*configuration.set(args, kwargs, config), **kwargs)

    return __init__


def slide_on_odd_layers(original: Function) -> Function:
    def forward(self: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        window = self.config.window_size
        if window is None or len(key) <= window[0] + 1:
            return original(self, query, key, value, attention_mask, *args, **kwargs)
        corrected(PATCH.id, "Gemma 2 would have its sliding window on the wrong layers, or on none")
        softmax, slides = self.scale_mask_softmax, self.layer_number % 2 == 1
        if slides:
            beyond = sys.modules[_GEMMA2].get_swa(len(query), len(key), window)
            attention_mask = beyond if attention_mask is None else beyond | attention_mask
        fused = softmax.scaled_masked_softmax_fusion and not slides  # the fused causal kernel reads no mask
        with attribute(self, "window_size", None), attribute(softmax, "scaled_masked_softmax_fusion", fused):
            return original(self, query, key, value, attention_mask, *args, **kwargs)

    return forward


def _wrap(target: str, make: Function, range_: str) -> Action:
    return wrap(target, make, confirm=mentions("window_size"), when=megatron_bridge(range_))


PATCH = Patch(
    id="megatron-bridge-own-windows",
    symptom="Gemma's or gpt-oss's logits differ from transformers' once a sequence is longer than the window",
    when=megatron_bridge("<0.6"),
    kind="correction",
    actions=[
        _wrap(f"{MODELS}.gemma.gemma2_bridge:Gemma2Bridge.provider_bridge", count_own_token, "<0.4"),
        _wrap(f"{MODELS}.gpt_oss.gpt_oss_bridge:GPTOSSBridge.provider_bridge", count_own_token, ">=0.3,<0.4"),
        _wrap(f"{MODELS}.gemma.gemma3_provider:Gemma3TEDotProductAttention.__init__", narrow_by_one, ">=0.3,<0.4"),
        _wrap(f"{_GEMMA2}:Gemma2DotProductAttention.forward", slide_on_odd_layers, ""),
    ],
)
