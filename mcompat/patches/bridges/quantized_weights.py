"""The bridges load an 8-bit weight without its scale, so a quantized checkpoint gives noise and no error.

Only a few families, such as DeepSeek-V3 in the later releases, are dequantized. Now every FP8 or int8 weight that has a
`_scale_inv` or `_scale` beside it is multiplied by that: one for the tensor, for each row or for each block. One with a
zero point, or in bitsandbytes' format, is refused. A weight that the bridge dequantizes itself is left to it.

It can go when the bridges dequantize or refuse every format.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE, MEGATRON_BRIDGE, MODEL_BRIDGE


def for_mbridge(original: Function) -> Function:
    def load_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.quantized import Scales

        open_files = self._get_safetensor_io

        def scaling_files(path: str) -> Any:
            files = open_files(path)
            read = files.load_some_hf_weight
            if scales := Scales(files.load_hf_weight_names(), lambda name: read([name])[name], self.hf_config):
                scales.check(Path(files.hf_dir))  # only the first tensor-parallel rank reads weights
                files.load_some_hf_weight = lambda names: {
                    name: scales.apply(name, weight, self.dtype, "mbridge") for name, weight in read(names).items()
                }
            return files

        with attribute(self, "_get_safetensor_io", scaling_files):
            return original(self, *args, **kwargs)

    return load_weights


def scale_in_a_load(original: Function) -> Function:
    def load_weights_hf_to_megatron(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.quantized import scaling_tasks

        build = self.build_conversion_tasks

        def build_scaling(hf_pretrained: Any, *args: Any, **kwargs: Any) -> Any:
            return scaling_tasks(build(hf_pretrained, *args, **kwargs), hf_pretrained)

        with attribute(self, "build_conversion_tasks", build_scaling):
            return original(self, *args, **kwargs)

    return load_weights_hf_to_megatron


def scale_in_a_stream(original: Function) -> Function:
    def stream_weights_hf_to_megatron(
        self: Any, hf_pretrained: Any, megatron_model: Any, conversion_tasks: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from mcompat.patches.bridges.impl.quantized import scaling_tasks
        from mcompat.value_head.head import chunks_of

        if conversion_tasks is None:
            conversion_tasks = self.build_conversion_tasks(hf_pretrained, chunks_of(megatron_model))
        conversion_tasks = scaling_tasks(conversion_tasks, hf_pretrained, kwargs.get("hf_state_dict"))
        yield from original(self, hf_pretrained, megatron_model, conversion_tasks, *args, **kwargs)

    return stream_weights_hf_to_megatron


_SYMPTOM = "Wrong logits, and no message, for an FP8 checkpoint"
_BUILDS_TASKS = mentions("build_conversion_tasks")

PATCHES = (
    Patch(
        id="mbridge-quantized-weights",
        symptom=_SYMPTOM,
        when=MBRIDGE,
        kind="correction",
        actions=[wrap(f"{BRIDGE}.load_weights", for_mbridge, confirm=mentions("_get_safetensor_io"))],
    ),
    Patch(
        id="megatron-bridge-quantized-weights",
        symptom=_SYMPTOM,
        when=MEGATRON_BRIDGE,
        kind="correction",
        actions=[
            wrap(f"{MODEL_BRIDGE}.load_weights_hf_to_megatron", scale_in_a_load, confirm=_BUILDS_TASKS),
            wrap(f"{MODEL_BRIDGE}.stream_weights_hf_to_megatron", scale_in_a_stream, confirm=_BUILDS_TASKS),
        ],
    ),
)
