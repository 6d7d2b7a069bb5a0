"""Frameworks that ask whether there is a GPU, and stop or take an unfinished path if there is none."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, mentions, replace, wrap
from mcompat.patches.device._asks_for_cuda import on_cpu_device


def answering(value: Any) -> Function:
    return lambda original: lambda *args, **kwargs: value


_SAYS_NO = all_of(on_cpu_device, lambda answer: answer is False)

PATCHES = (
    Patch(
        id="verl-cpu-device",
        symptom="ValueError: Unknown device: cpu",
        doc="""Up to 0.7, verl has Megatron engines only for the devices `cuda` and `npu`. On the CPU device its own
        device module is told that CUDA is there. It can go when these releases are no longer used.""",
        when={"verl": ">=0.4,<0.8"},
        actions=[
            replace("verl.utils.device:is_cuda_available", lambda _: True, needed=_SAYS_NO),
        ],
    ),
    Patch(
        id="llamafactory-cpu-device",
        symptom="ValueError: Your setup doesn't support bf16/gpu.",
        doc="""Without a GPU, LLaMA-Factory's launcher starts no process and transformers' training arguments refuse
        bf16. On the CPU device the first counts one device and the second accept it. It can go when they ask
        `torch.cuda` alone.""",
        when={"llamafactory": ">=0.9"},
        actions=[
            wrap(
                "llamafactory.extras.misc:get_device_count",
                answering(1),
                needed=all_of(on_cpu_device, mentions("is_torch_cuda_available")),
            ),
            wrap(
                "transformers.training_args:is_torch_bf16_gpu_available",
                answering(True),
                needed=all_of(on_cpu_device, callable),
            ),
        ],
    ),
)
