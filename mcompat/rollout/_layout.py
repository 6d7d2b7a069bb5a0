"""The weights of an architecture, under the names and in the shapes of its Hugging Face checkpoint."""

from __future__ import annotations

import copy
import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from mcompat.errors import UnsupportedError


@dataclass(frozen=True)
class Layout:
    weights: dict[str, Any]  # views of the model's own tensors, wherever transformers' conversion allows
    tied: set[str]  # further names of a weight, which a checkpoint leaves out
    optional: list[str]  # patterns for what a checkpoint may hold and transformers does not build, such as MTP layers

    def is_optional(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.optional)


class _KeepViews(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = function in (torch.Tensor.contiguous, torch.Tensor.clone)
        return args[0] if copies else function(*args, **(kwargs or {}))


def _as_saved(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """transformers renames some weights as it loads them, and from version 5 fuses the experts."""
    if importlib.util.find_spec("transformers.core_model_loading"):
        from transformers.core_model_loading import revert_weight_conversion

        with _KeepViews():
            return dict(revert_weight_conversion(model, weights))
    for saved, loaded in getattr(model, "_checkpoint_conversion_mapping", {}).items():
        prefix = re.sub(r"\(.*\)", "", saved.lstrip("^"))
        weights = {re.sub(f"^{loaded}", prefix, name): weight for name, weight in weights.items()}
    return weights


def of_model(model: Any) -> Layout:
    state = model.state_dict(keep_vars=True)
    first_names = {id(weight): name for name, weight in reversed(state.items())}
    weights = {name: state[name].detach() for name in reversed(first_names.values())}
    optional = list(model._keys_to_ignore_on_load_unexpected or ())
    return Layout(_as_saved(model, weights), state.keys() - weights.keys(), optional)


def of_config(config: Any, trust_remote_code: bool) -> Layout:
    """For an engine that does not say which names it takes. No memory is allocated."""
    config = copy.deepcopy(config)
    architecture = (config.architectures or [""])[0]
    try:
        with torch.device("meta"):
            if hasattr(transformers, architecture):
                model = getattr(transformers, architecture)._from_config(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UnsupportedError(
            f"transformers {transformers.__version__} cannot build the engine's architecture, {architecture}, "
            f"so its weights cannot be checked: {error}"
        ) from error
    return of_model(model)
