"""Run unmodified Megatron on CPU over gloo. Turned on by `MCOMPAT_DEVICE=cpu`, and never as a fallback.

Requests for a CUDA device get the CPU, streams and events do nothing, NCCL groups become gloo groups, and
Megatron's `@jit_fuser` functions run eagerly, so no C++ compiler is needed. One generator serves as both the CPU's
and the device's. TransformerEngine, apex and flash-attn look absent, as their kernels need a GPU. Nothing here changes
a process in which the variable is unset.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Journal, Patch, custom, has_parameter, mentions, replace, wrap
from mcompat.engine.overlay import Overlay, is_real_module
from mcompat.engine.selection import CPU_DEVICE


def redirect_torch(torch: Any, journal: Journal) -> None:
    from mcompat.patches.device.impl import cuda_api, distributed, gpu_packages, tensors

    for part in (tensors, cuda_api, distributed, gpu_packages):
        part.install(journal)


def share_generator(random: Any, journal: Journal) -> None:
    from mcompat.patches.device.impl import megatron_rng

    megatron_rng.install(random, journal)


def is_torchs(jit_fuser: Any) -> bool:
    return bool(jit_fuser.__module__.startswith("torch"))


def run_eagerly(jit_fuser: Any) -> Any:
    return lambda function: function


def convert_on_host(original: Function) -> Function:
    """Megatron converts only tensors that it had to copy from a GPU, but its callers need the array either way."""

    def maybe_move_tensor_to_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor

    return maybe_move_tensor_to_cpu


def accept_any_device(original: Function) -> Function:
    def _is_cuda(tensor: Any) -> None:
        assert tensor is not None

    return _is_cuda


def read_index_as_cpu(torch: Any) -> Overlay:
    """`torch.device` and `torch.Generator` are C types that cannot be redirected for everyone."""
    from mcompat.patches.device.impl.tensors import on_cpu

    return Overlay(
        torch,
        device=lambda device: torch.device(on_cpu(device)),
        Generator=lambda device="cpu": torch.Generator(on_cpu(device)),
    )


DEVICE_INDEX_USERS = (
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding",
    "megatron.core.inference.text_generation_controllers.text_generation_controller",
)
GEMMA2 = "megatron.bridge.models.gemma.gemma2_provider"
CORE = {"megatron-core": ""}

PATCH = Patch(
    id=CPU_DEVICE,
    symptom="AssertionError: Torch not compiled with CUDA enabled",
    when={"torch": ""},
    opt_in=True,
    actions=[
        custom("torch", redirect_torch),
        custom(
            "megatron.core.tensor_parallel.random",
            share_generator,
            confirm=lambda random: hasattr(random, "_set_cuda_rng_state"),
            when=CORE,
        ),
        replace("megatron.core.jit:jit_fuser", run_eagerly, confirm=is_torchs, when=CORE),
        *(
            replace(f"{module}:torch", read_index_as_cpu, needed=is_real_module, when={"megatron-core": ">=0.15"})
            for module in DEVICE_INDEX_USERS
        ),
        wrap(
            "megatron.core.inference.communication_utils:_is_cuda",
            accept_any_device,
            confirm=mentions("is_cuda"),
            when=CORE,
        ),
        wrap(
            "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
            convert_on_host,
            needed=has_parameter("as_numpy"),
            when={"megatron-core": ">=0.12"},
        ),
        # FlexAttention needs a C++ compiler on CPU, and has no backward pass there.
        replace(f"{GEMMA2}:_HAVE_FLEX_ATTN", lambda _: False, needed=bool, when={"megatron-bridge": ">=0.6,<0.7"}),
    ],
)
