"""A vocabulary that is padded for tensor parallelism fails to load on one rank, or is exported with its padding.

The other ranks wait meanwhile. A load now fills the padding with zeros, and an export has as many rows as the Hugging
Face config's `vocab_size`. A vocabulary that does not fit is an error on every tensor-parallel rank. A parameter that
megatron-bridge's `allowed_mismatched_params` names is left to the bridge.

It can go when the bridges pad and trim by the shapes of the model and the checkpoint.
"""

from __future__ import annotations

from contextvars import ContextVar
from fnmatch import fnmatch
from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap
from mcompat.errors import UsageError
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE, MEGATRON_BRIDGE, MODEL_BRIDGE, MODELS, megatron_bridge

_VOCABULARY = ("word_embeddings.weight", "output_layer.weight", "output_layer.to_wrap.weight")
_left_alone: ContextVar[Any] = ContextVar("left_alone", default=())


def _padded(weight: Any, rows: int) -> Any:
    import torch

    return weight if len(weight) >= rows else torch.nn.functional.pad(weight, (0, 0, 0, rows - len(weight)))


def _size(config: Any) -> int | None:
    from mcompat.patches.bridges.impl.hf_config import text_config

    return getattr(text_config(config), "vocab_size", None)


def _trimmed(weight: Any, size: int, bridge: str) -> Any:
    corrected(f"{bridge}-padded-vocabulary", f"a vocabulary of {size} would be exported with {len(weight)} rows")
    return weight[:size]


def note_exceptions(original: Function) -> Function:
    def load_weights_hf_to_megatron(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _left_alone.set(kwargs.get("allowed_mismatched_params") or (args[2:] and args[2]) or ())
        try:
            return original(self, *args, **kwargs)
        finally:
            _left_alone.reset(token)

    return load_weights_hf_to_megatron


def pad(original: Function) -> Function:
    def hf_to_megatron(self: Any, hf_weights: Any, megatron_module: Any) -> Any:
        name = self.megatron_param
        if (
            hf_weights is not None
            and name.endswith(_VOCABULARY)
            and not any(fnmatch(name, p) for p in _left_alone.get())
        ):
            rows = getattr(megatron_module, "num_embeddings", None) or getattr(megatron_module, "output_size", 0)
            if 1 < rows < len(hf_weights):
                raise UsageError(f"{self.hf_param} has {len(hf_weights)} rows, and the model's vocabulary only {rows}")
            hf_weights = _padded(hf_weights, rows)
        return original(self, hf_weights, megatron_module)

    return hf_to_megatron


def trim(original: Function) -> Function:
    def stream_weights_megatron_to_hf(
        self: Any, megatron_model: Any, hf_pretrained: Any, *args: Any, **kwargs: Any
    ) -> Any:
        size = _size(getattr(hf_pretrained, "config", hf_pretrained))
        for pair in original(self, megatron_model, hf_pretrained, *args, **kwargs):
            name, weight = pair
            if size and weight.dim() == 2 and len(weight) > size and ".layers." not in name:
                mapping = self.mapping_registry().hf_to_megatron_lookup(name.replace(".base_layer", ""))
                if name == "lm_head.weight" or (mapping and mapping.megatron_param.endswith(_VOCABULARY)):
                    pair = pair._replace(weight=_trimmed(weight, size, "megatron-bridge"))
            yield pair

    return stream_weights_megatron_to_hf


def pad_for_mbridge(original: Function) -> Function:
    def _weight_split_across_tp(self: Any, name: str, weight: Any, param: Any, tp_split_size: int) -> Any:
        if name.endswith(_VOCABULARY) and len(weight) == _size(self.hf_config):
            weight = _padded(weight, len(param) * tp_split_size)
        return original(self, name, weight, param, tp_split_size)

    return _weight_split_across_tp


def load_by_shape(original: Function) -> Function:
    """The bridge's own padding goes by sizes that it notes only if it builds the model, and not for every family."""

    def load_weights(self: Any, models: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches._shadow import attribute

        size, built = _size(self.hf_config), next(filter(None, (_rows(model) for model in models)), None)
        if size and built and built < size:
            raise UsageError(f"The checkpoint has a vocabulary of {size}, and the model one of only {built}")
        with attribute(self, "make_vocab_size_divisible_by", None):
            return original(self, models, *args, **kwargs)

    return load_weights


def _rows(model: Any) -> int | None:
    from mcompat.patches.bridges.impl.model_view import unwrap

    return getattr(unwrap(model), "vocab_size", None)


def export_by_shape(original: Function) -> Function:
    def export_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        size = _size(self.hf_config)
        names = {theirs for ours, theirs in self._DIRECT_MAPPING.items() if ours.endswith(_VOCABULARY)}
        for name, weight in original(self, *args, **kwargs):
            yield name, _trimmed(weight, size, "mbridge") if name in names and size and len(weight) > size else weight

    return export_weights


def note_sizes(original: Function) -> Function:
    def _weight_to_hf_format(self: Any, name: str, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if name.endswith(_VOCABULARY):
            self.vocab_size, self.padded_vocab_size = self.vocab_size or _size(self.hf_config), len(weight)
        return original(self, name, weight, *args, **kwargs)

    return _weight_to_hf_format


def pad_latent_model(original: Function) -> Function:
    def _get_gptmodel_args(self: Any) -> Any:
        arguments, unit = original(self), self.make_vocab_size_divisible_by
        if unit and arguments["vocab_size"] % self.mpu.tp_size:  # a model that could be built keeps its shape
            arguments["vocab_size"] += -arguments["vocab_size"] % unit
        return arguments

    return _get_gptmodel_args


PATCHES = (
    Patch(
        id="mbridge-padded-vocabulary",
        symptom="AssertionError in _weight_to_mcore_format on one rank, with make_vocab_size_divisible_by",
        when=MBRIDGE,
        kind="correction",
        actions=[
            wrap(f"{BRIDGE}.load_weights", load_by_shape, confirm=mentions("_weight_split_across_tp")),
            wrap(f"{BRIDGE}._weight_split_across_tp", pad_for_mbridge, confirm=has_parameter("tp_split_size")),
            wrap(f"{BRIDGE}.export_weights", export_by_shape, confirm=mentions("_weight_to_hf_format")),
            wrap(f"{BRIDGE}._weight_to_hf_format", note_sizes, confirm=mentions("padded_vocab_size")),
            wrap(
                "mbridge.models.deepseek_v3:DeepseekV3Bridge._get_gptmodel_args",
                pad_latent_model,
                confirm=mentions("vocab_size"),
            ),
        ],
    ),
    Patch(
        id="megatron-bridge-padded-vocabulary",
        symptom="ValueError: Cannot evenly split dimension 0 size 101 across 2 TP ranks",
        when=MEGATRON_BRIDGE,
        kind="correction",
        actions=[
            wrap(
                f"{MODEL_BRIDGE}.load_weights_hf_to_megatron",
                note_exceptions,
                confirm=mentions("build_conversion_tasks"),
            ),
            wrap(
                f"{MODELS}.conversion.param_mapping:ColumnParallelMapping.hf_to_megatron",
                pad,
                confirm=mentions("scatter_to_tp_ranks"),
            ),
            wrap(
                f"{MODEL_BRIDGE}.stream_weights_megatron_to_hf",
                trim,
                confirm=has_parameter("hf_pretrained"),
                when=megatron_bridge("<0.8"),
            ),
        ],
    ),
)
