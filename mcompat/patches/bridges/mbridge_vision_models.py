"""mbridge's vision-language models fail on valid input, or pass over it.

- Qwen2.5-VL raises on a video, and ignores one that comes with an image.
- It counts positions from one rank's tokens under context parallelism. That is refused.
- Its tower has the sizes of the released models whatever the config says, and the language model's epsilon.
- It cannot read a checkpoint under the names that transformers gives since 4.52. Such a one now keeps its names.
- Under transformers 5 it looks for the language model's sizes outside `text_config`.
- Its attention, and Gemma 3's layers, reject keywords that newer cores pass as None.
- Gemma 3's attention rejects the process groups that cores from 0.14 hand it, and that it does not use.
- Qwen2.5-VL and GLM-4V reject `loss_mask`, which now goes to the language model.

It can go when mbridge's wheel has these fixes.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, lacks_parameter, mentions, not_, refuse, signature_of, wrap
from mcompat.patches.bridges._qwen3_vl import rejects
from mcompat.patches.bridges._targets import MBRIDGE
from mcompat.patches.bridges._whole_batches import refusing_context_parallelism
from mcompat.patches.bridges.qwen3_vl_loss_mask import forward_loss_mask
from mcompat.patches.bridges.rope_theta import reading_own_config

_QWEN = "mbridge.models.qwen2_5_vl"
_TOWER = {
    "depth": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_heads": "num_attention_heads",
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "fullatt_block_indexes": "fullatt_block_indexes",
    "window_size": "_qwen2_5_vl_window_size",
}


def join_videos(original: Function) -> Function:
    import torch

    signature = signature_of(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        if given.get("video_grid_thw") is not None:
            if given.get("image_grid_thw") is not None:
                corrected(PATCH.id, "a video that comes with an image would be ignored")
            # The model runs its tower on the images alone, and takes what is left after them for the videos.
            for images, videos in (("pixel_values", "pixel_values_videos"), ("image_grid_thw", "video_grid_thw")):
                if given.get(videos) is not None:
                    given[images] = torch.cat([given[name] for name in (images, videos) if given.get(name) is not None])
        return original(*call.args, **call.kwargs)

    return forward


def note_tower(original: Function) -> Function:
    def _build_config(self: Any) -> Any:
        config, tower = original(self), self.hf_config.vision_config
        config._mcompat_tower = {ours: getattr(tower, theirs) for theirs, ours in _TOWER.items()}
        return config

    return _build_config


def size_tower(original: Function) -> Function:
    def get_vision_model_config(config: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(config, *args, **kwargs)
        vars(config).update(getattr(config, "_mcompat_tower", {}))
        config.layernorm_epsilon = 1e-6  # the tower has its own, and not the language model's
        config.num_query_groups = config.num_attention_heads
        config.kv_channels = config.hidden_size // config.num_attention_heads
        return config

    return get_vision_model_config


def note_names(original: Function) -> Function:
    def _get_safetensor_io(self: Any, weights_path: str) -> Any:
        files = original(self, weights_path)
        self._mcompat_new_names = any(name.startswith("model.language_model.") for name in files.load_hf_weight_names())
        return files

    return _get_safetensor_io


def use_stored_names(original: Function) -> Function:
    def _weight_name_mapping_mcore_to_hf(self: Any, name: str) -> Any:
        names = original(self, name)
        if not getattr(self, "_mcompat_new_names", False):
            return names
        return [_new_name(name) for name in names]

    return _weight_name_mapping_mcore_to_hf


def _new_name(name: str) -> str:
    if name.startswith("model."):
        return f"model.language_model.{name.removeprefix('model.')}"
    return f"model.{name}" if name.startswith("visual.") else name


def drop_unset(original: Function) -> Function:
    known = signature_of(original).parameters

    def forward(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - known.keys():
            if kwargs.pop(name) is not None:
                refuse(f"{original.__qualname__}({name}=...)", package="mbridge")
        return original(*args, **kwargs)

    return forward


def accept_groups(original: Function) -> Function:
    def __init__(*args: Any, pg_collection: Any = None, **kwargs: Any) -> None:
        original(*args, **kwargs)

    return __init__


_BRIDGE = f"{_QWEN}:Qwen2_5VLBridge"
_KEEPS_BATCH_WHOLE = not_(mentions("preprocess_packed_seqs"))  # later checkouts divide it there
_OLD_READER = not_(mentions("Qwen2_5VLSafeTensorIO"))

PATCH = Patch(
    id="mbridge-vision-models",
    symptom="TypeError: Qwen2_5VLSelfAttention.forward() got an unexpected keyword argument 'rotary_pos_cos_sin'",
    when=MBRIDGE,
    kind="correction",
    actions=[
        # A checkout that takes the mask has the videos right too.
        wrap(f"{_QWEN}.model:Qwen2_5VLModel.forward", join_videos, needed=rejects("loss_mask")),
        wrap(f"{_QWEN}.model:Qwen2_5VLModel.forward", forward_loss_mask, needed=rejects("loss_mask")),
        wrap(
            f"{_QWEN}.model:Qwen2_5VLModel.forward",
            refusing_context_parallelism("Qwen2.5-VL", "mbridge"),
            needed=_KEEPS_BATCH_WHOLE,
        ),
        wrap("mbridge.models.glm4_vl.model:Glm4VLModel.forward", forward_loss_mask, needed=rejects("loss_mask")),
        wrap(f"{_BRIDGE}._build_config", note_tower, confirm=mentions("mrope_section")),
        wrap(f"{_QWEN}:get_vision_model_config", size_tower, confirm=mentions("fullatt_block_indexes")),
        *(
            wrap(f"{_BRIDGE}._weight_to_{side}_format", reading_own_config, confirm=mentions("num_key_value_heads"))
            for side in ("hf", "mcore")
        ),
        wrap(f"{_BRIDGE}._get_safetensor_io", note_names, needed=_OLD_READER),
        wrap(f"{_BRIDGE}._weight_name_mapping_mcore_to_hf", use_stored_names, confirm=mentions("_DIRECT_MAPPING")),
        wrap(f"{_QWEN}.attention:Qwen2_5VLSelfAttention.forward", drop_unset, needed=rejects("rotary_pos_cos_sin")),
        wrap(
            "mbridge.models.gemma3.transformer_layer:Gemma3TransformerLayer.forward",
            drop_unset,
            needed=rejects("rotary_pos_cos_sin"),
        ),
        wrap(
            "mbridge.models.ext.llama3_cp.llama3_cp_memory_efficient_attention:MemoryEfficientAttention.__init__",
            accept_groups,
            needed=lacks_parameter("pg_collection"),
        ),
    ],
)
