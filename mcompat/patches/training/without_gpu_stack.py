"""`megatron.training` starts only with CUDA, and some of its releases need nvcc, triton or TransformerEngine too.

It calls none of the three in a plain run. Up to 0.16 `legacy.fused_kernels.load` asks nvcc for its version and builds
nothing, so without a CUDA toolkit it is left out. 0.16 imports triton for the batch-invariant kernels, which get a
stand-in that raises when they are launched. 0.12 asks for TransformerEngine's version at every load, to repair FP8
weights that cannot exist without it. On the CPU device the start-up module is told that CUDA is there.

It can go when 0.17 is the oldest release and the start-up runs without CUDA.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, mentions, package_absent, wrap
from mcompat.patches._declare import on
from mcompat.patches.bridges.optional_imports import stand_in_for
from mcompat.patches.device._asks_for_cuda import answer_yes


def only_with_toolkit(original: Function) -> Function:
    def load(args: Any) -> None:
        from torch.utils import cpp_extension

        if cpp_extension.CUDA_HOME is not None:
            original(args)

    return load


def never(original: Function) -> Function:
    return lambda *args, **kwargs: False


PATCH = Patch(
    id="training-without-gpu-stack",
    symptom="AssertionError: Megatron requires CUDA.",
    when=on(">=0.11"),
    actions=[
        answer_yes("megatron.training.initialize"),
        wrap("megatron.legacy.fused_kernels:load", only_with_toolkit, needed=mentions("CUDA_HOME"), when=on("<0.17")),
        stand_in_for("triton", "megatron.core.transformer.custom_layers.batch_invariant_kernels", on(">=0.16,<0.17")),
        wrap(
            "megatron.training.checkpointing:is_te_min_version",
            never,
            needed=all_of(package_absent("transformer-engine"), mentions("get_te_version")),
            when=on(">=0.12,<0.13"),
        ),
    ],
)
