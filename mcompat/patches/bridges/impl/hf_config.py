"""Read a Hugging Face config the same way under transformers 4 and 5."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from mcompat.engine import refuse
from mcompat.errors import MCompatWarning
from mcompat.patches._shadow import attribute

_TEXT_CONFIGS = ("text_config", "llm_config")


def config_of(auto_bridge: Any) -> Any:
    """megatron-bridge holds either a config or a lazy model that has one."""
    return getattr(auto_bridge.hf_pretrained, "config", auto_bridge.hf_pretrained)


def text_config(config: Any) -> Any:
    config = getattr(config, "thinker_config", None) or config
    return next(filter(None, (getattr(config, name, None) for name in _TEXT_CONFIGS)), config)


def rope_type(parameters: Mapping[str, Any] | None) -> str:
    parameters = parameters or {}
    return str(parameters.get("rope_type") or parameters.get("type") or "default")


def _rope_attributes(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None)
    if not isinstance(parameters, Mapping) or not parameters:
        return {}
    if "rope_theta" not in parameters:
        if not hasattr(config, "rope_theta") and all(isinstance(value, Mapping) for value in parameters.values()):
            why = f"the bridge reads one rope_theta, and this config has one for each of {', '.join(parameters)}"
            refuse("rope_parameters for each layer type", why=why, until="4.57", package="transformers")
        return {}
    attributes = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    if rope_type(parameters) != "default" or "mrope_section" in parameters:
        attributes["rope_scaling"] = parameters
    if _is_misread(config, parameters["rope_theta"]):
        return attributes
    return {name: value for name, value in attributes.items() if vars(config).get(name) is None}


def _is_misread(config: Any, theta: float) -> bool:
    """Transformers 4 gives a config that transformers 5 wrote its class's default `rope_theta`."""
    parameter = inspect.signature(type(config).__init__).parameters.get("rope_theta")
    misread = parameter is not None and parameter.default == getattr(config, "rope_theta", None) != theta
    if misread:
        warnings.warn(
            f"This config has rope_parameters, which transformers 4 ignores. Megatron gets its rope_theta={theta}; "
            f"set the same on any transformers 4 model made from it, which would use {config.rope_theta}.",
            MCompatWarning,
            stacklevel=2,
        )
    return misread


@contextmanager
def as_in_transformers_4(config: Any) -> Iterator[None]:
    """Inside, the config has the attributes that transformers 5 moved. Those that the user has set stay."""
    text = text_config(config)
    attributes = _rope_attributes(text)
    if not hasattr(text, "tie_word_embeddings") and hasattr(config, "tie_word_embeddings"):
        attributes["tie_word_embeddings"] = config.tie_word_embeddings
    with ExitStack() as shadows:
        if getattr(config, "model_type", None) == "qwen2_5_vl":  # transformers 4 passes these on to the text config
            for name, value in vars(text).items():
                if not hasattr(config, name):
                    shadows.enter_context(attribute(config, name, value))
        for name, value in attributes.items():
            for owner in (text, config) if text is not config and name not in vars(config) else (text,):
                shadows.enter_context(attribute(owner, name, value))
        yield
