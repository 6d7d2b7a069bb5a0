"""Run unmodified Megatron on CPU over gloo. Turned on by `MCOMPAT_DEVICE=cpu`, and never as a fallback.

Requests for a CUDA device get the CPU, streams and events do nothing, NCCL groups become gloo groups, and
Megatron's `@jit_fuser` functions run eagerly, so no C++ compiler is needed. One generator serves as both the CPU's
and the device's. Nothing here changes a process in which the variable is unset.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Journal, Patch, always, custom, has_parameter, replace, wrap
from mcompat.engine.selection import CPU_DEVICE


def redirect_torch(torch: Any, journal: Journal) -> None:
    from mcompat.runtime.cpu_device import cuda_api, distributed, tensors

    for part in (tensors, cuda_api, distributed):
        part.install(journal)


def share_generator(random: Any, journal: Journal) -> None:
    from mcompat.runtime.cpu_device import megatron_rng

    megatron_rng.install(random, journal)


def run_eagerly(jit_fuser: Any) -> Any:
    return lambda function: function


def convert_on_host(original: Function) -> Function:
    """Megatron converts only tensors that it had to copy from a GPU, but its callers need the array either way."""

    def maybe_move_tensor_to_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor

    return maybe_move_tensor_to_cpu


CORE = {"megatron-core": ""}

PATCH = Patch(
    id=CPU_DEVICE,
    symptom="AssertionError: Torch not compiled with CUDA enabled",
    when={"torch": ""},
    opt_in=True,
    actions=[
        custom("torch", redirect_torch, needed=always),
        custom("megatron.core.tensor_parallel.random", share_generator, needed=always, when=CORE),
        replace("megatron.core.jit:jit_fuser", run_eagerly, needed=always, when=CORE),
        wrap(
            "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
            convert_on_host,
            needed=has_parameter("as_numpy"),
            when={"megatron-core": ">=0.12"},
        ),
    ],
)
