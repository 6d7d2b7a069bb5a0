"""Targets and helpers that the inference patches have in common."""

from __future__ import annotations

from typing import Any

from mcompat import _settings
from mcompat.engine import refuse
from mcompat.engine.fields import Field
from mcompat.engine.probes import Condition
from mcompat.versions.locate import find_spec

INFERENCE = "megatron.core.inference"
WRAPPERS = f"{INFERENCE}.model_inference_wrappers"
BASE_WRAPPER = f"{WRAPPERS}.abstract_model_inference_wrapper:AbstractModelInferenceWrapper"
GPT_WRAPPER = f"{WRAPPERS}.gpt.gpt_inference_wrapper:GPTInferenceWrapper"
STATIC_ENGINE = f"{INFERENCE}.engines.static_engine:StaticInferenceEngine"
STATIC_CONTEXT = f"{INFERENCE}.contexts.static_context:StaticInferenceContext"

# On a wrapper that was built in the style of another release.
TRANSLATED = "_mcompat_translated"


@Condition
def on_cpu_device(_: object) -> bool:
    return bool(_settings.read("MCOMPAT_DEVICE") == "cpu")


@Condition
def no_flash_attn(_: object) -> bool:
    kernels = ("flash_attn", "flash_attn_3", "flashattn_hopper", "nvidia_chunked_flash_attn")
    return on_cpu_device(None) or not any(map(find_spec, kernels))


def only(owner: str, name: str, default: Any, *, since: str) -> Field:
    """A field of a later release, which is refused unless it has its default."""

    def check(value: Any) -> None:
        if value != default:
            refuse(f"{owner}({name}={value!r})", since=since)

    return Field(name, default, check)
