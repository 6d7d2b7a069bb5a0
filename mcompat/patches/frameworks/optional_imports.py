"""Packages that a framework imports on the way to training, and that this training never calls."""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE, megatron_bridge
from mcompat.patches.bridges.optional_imports import stand_in_for
from mcompat.patches.device._asks_for_cuda import answer_yes

_TRAINING = "megatron.bridge.training"

PATCHES = (
    Patch(
        id="megatron-bridge-training-loop",
        symptom="ModuleNotFoundError: No module named 'modelopt'",
        doc="""megatron-bridge's training loop, and its checkpoint code that verl's LoRA uses, import modelopt,
        nvidia-resiliency-ext and megatron-energon. Where one is absent, those modules get a stand-in that only they
        see. Four modelopt calls are made for every model; they do nothing for one that modelopt has not changed, and
        neither do their stand-ins. Any other use, and a checkpoint with modelopt's state, is an error that names the
        package. On the CPU device, the loop's start-up module is also told that CUDA is there. It can go when the
        bridge guards these imports and starts without CUDA.""",
        when=MEGATRON_BRIDGE,
        actions=[
            *(
                stand_in_for("modelopt", f"{_TRAINING}.{module}", megatron_bridge(">=0.3"))
                for module in (
                    "checkpointing",
                    "eval",
                    "gpt_step",
                    "train",
                    "post_training.distillation",
                    "post_training.lsq",
                )
            ),
            answer_yes(f"{_TRAINING}.initialize"),
            stand_in_for("nvidia_resiliency_ext", f"{_TRAINING}.pretrain"),
            stand_in_for("modelopt", f"{_TRAINING}.post_training.checkpointing"),
            *(
                stand_in_for("megatron.energon", f"megatron.bridge.data.energon.{module}", megatron_bridge(">=0.3"))
                for module in ("base_energon_datamodule", "hf_task_encoder", "metadata", "task_encoder_utils")
            ),
        ],
    ),
    Patch(
        id="llamafactory-optional-imports",
        symptom="ModuleNotFoundError: No module named 'torchaudio'",
        doc="""LLaMA-Factory imports torchaudio, which has no build for the newest torch, and calls it only for audio.
        Where it is absent, that module gets a stand-in that raises when called. It can go when the import is
        guarded.""",
        when={"llamafactory": ">=0.9"},
        actions=[stand_in_for("torchaudio", "llamafactory.data.mm_plugin")],
    ),
)
