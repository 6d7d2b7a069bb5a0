"""The bridges cannot load a critic from a folder that holds a token classifier.

megatron-bridge rejects the architecture, and both pass over `score.weight`. A bridge now takes such a folder for its
family's causal model, and a load fills the head from `mcompat.attach_value_head` with the classifier's weight and
bias. More than one label is an error. An architecture that the bridge has a class of its own for is left to it.

It stays for as long as the value head does.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, BRIDGE, MBRIDGE, MEGATRON_BRIDGE, MODEL_BRIDGE


def _architectures(auto_bridge: Any, config: Any) -> Any:
    from mcompat.patches.bridges.impl.classifier import as_policy

    names = getattr(config, "architectures", None)
    if not isinstance(names, list) or as_policy(names) == names:
        return None
    return None if set(names) & set(auto_bridge.list_supported_models()) else as_policy(names)


def judge_as_policy(original: Function) -> Function:
    def judge(cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches._shadow import attribute

        if (names := _architectures(cls, config)) is None:
            return original(cls, config, *args, **kwargs)
        with attribute(config, "architectures", names):
            return original(cls, config, *args, **kwargs)

    return judge


def hold_as_policy(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from mcompat.patches.bridges.impl.hf_config import config_of

        original(self, *args, **kwargs)
        if names := _architectures(self, config := config_of(self)):
            config.architectures = names

    return __init__


def for_megatron_bridge(original: Function) -> Function:
    def load_weights_hf_to_megatron(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.classifier import load_score

        chunks = original(self, *args, **kwargs)
        held = next((value for value in (*args, *kwargs.values()) if hasattr(value, "model_name_or_path")), None)
        if held is not None and "TokenClassification" not in type(self).__name__:
            load_score(chunks, held.state, held.state.__getitem__, held.model_name_or_path)
        return chunks

    return load_weights_hf_to_megatron


def for_mbridge(original: Function) -> Function:
    def load_weights(self: Any, models: Any, weights_path: str, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.classifier import load_score

        result, files = original(self, models, weights_path, *args, **kwargs), self.safetensor_io
        load_score(models, files.load_hf_weight_names(), files.load_one_hf_weight, weights_path)
        return result

    return load_weights


PATCHES = (
    Patch(
        id="mbridge-critic-folders",
        symptom="A critic that is loaded from a token classifier keeps its random head",
        when=MBRIDGE,
        kind="correction",
        actions=[wrap(f"{BRIDGE}.load_weights", for_mbridge, confirm=mentions("safetensor_io"))],
    ),
    Patch(
        id="megatron-bridge-critic-folders",
        symptom="ValueError: Model architecture not supported by AutoBridge, for Qwen3ForTokenClassification",
        when=MEGATRON_BRIDGE,
        actions=[
            wrap(f"{AUTO_BRIDGE}.supports", judge_as_policy, confirm=mentions("architectures")),
            wrap(f"{AUTO_BRIDGE}._validate_config", judge_as_policy, confirm=mentions("architectures")),
            wrap(f"{AUTO_BRIDGE}.__init__", hold_as_policy, confirm=has_parameter("hf_pretrained")),
            wrap(
                f"{MODEL_BRIDGE}.load_weights_hf_to_megatron",
                for_megatron_bridge,
                confirm=mentions("build_conversion_tasks"),
            ),
        ],
    ),
)
