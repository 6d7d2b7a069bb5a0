"""slime's training entry on recorded rollouts, which needs neither an engine nor a GPU."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, mentions, not_, replace, wrap
from mcompat.engine.overlay import Overlay, is_real_module
from mcompat.patches.bridges.optional_imports import stand_in_for
from mcompat.patches.device._asks_for_cuda import answer_yes, on_cpu_device

_SLIME = {"slime": ""}
_MEGATRON = "slime.backends.megatron_utils"
_BACKUPS = ("disable_grad_buffers_cpu_backup", "disable_param_buffers_cpu_backup")
_SGLANG_USERS = (
    *("ray.rollout", "backends.megatron_utils.sglang"),
    *("backends.sglang_utils.arguments", "backends.sglang_utils.sglang_engine"),
)


def stay_in_memory(original: Function) -> Function:
    def slime_validate_args(args: Any) -> None:
        before = {name: getattr(args, name, False) for name in _BACKUPS}
        original(args)
        vars(args).update(before, offload_train=False)

    return slime_validate_args


def leave_value_bias(original: Function) -> Function:
    def load_model_hf_weights(args: Any, model: Any, path: Any, config: Any, get_hf_tensor: Function) -> None:
        import torch

        def get_tensor(name: str, *rest: Any) -> Any:
            try:
                return get_hf_tensor(name, *rest)
            except KeyError:
                if not name.endswith("output_layer.bias"):
                    raise
                return torch.zeros(1)  # slime refuses this shape for any other output layer

        original(args, model, path, config, get_tensor)

    return load_model_hf_weights


def is_numpy_2(numpy: Any) -> bool:
    return is_real_module(numpy) and not numpy.__version__.startswith("1.")


PATCHES = (
    Patch(
        id="slime-optional-imports",
        symptom="ModuleNotFoundError: No module named 'sglang'",
        doc="""slime imports SGLang, its router, wandb and torch-memory-saver even with `--debug-train-only`. Where one
        is absent, those modules get a stand-in that raises when it is used. It can go when the imports are guarded.""",
        when=_SLIME,
        actions=[
            *(stand_in_for("sglang sglang_router", f"slime.{module}") for module in _SGLANG_USERS),
            *(stand_in_for("wandb", f"slime.observability.{module}_utils") for module in ("logging", "wandb")),
            stand_in_for("torch_memory_saver", f"{_MEGATRON}.actor"),
        ],
    ),
    Patch(
        id="slime-numpy-2",
        symptom="AssertionError: Megatron does not support numpy 2.x",
        doc="""slime asserts numpy 1 for the sake of `np.product`, which Megatron's checkpoints called up to 0.12 and
        `checkpoint-numpy-product` supplies. The module that asserts this is shown such a version. It can go with the
        assertion.""",
        when=_SLIME,
        actions=[replace(f"{_MEGATRON}.initialize:np", lambda np: Overlay(np, __version__="1."), needed=is_numpy_2)],
    ),
    Patch(
        id="slime-critic-bias",
        symptom="KeyError: \"Unsupported Megatron parameter 'output_layer.bias'\"",
        doc="""When slime's critic starts from a Hugging Face model, its loader skips the value head's weight and stops
        at the bias. That now keeps its initial value, 0. It can go when the loader skips both.""",
        when=_SLIME,
        actions=[
            wrap(
                f"{_MEGATRON}.hf_to_megatron.common:load_model_hf_weights",
                leave_value_bias,
                needed=all_of(mentions("output_layer.weight"), not_(mentions("output_layer.bias"))),
            )
        ],
    ),
    Patch(
        id="slime-cpu-device",
        symptom="RuntimeError: No usable accelerator was detected.",
        doc="""On the CPU device, slime's accelerator modules are told that CUDA is there. With a critic slime moves
        each model to the host between its steps, through a CUDA library; on the host already, they stay where they
        are. It can go when slime has a CPU accelerator.""",
        when=_SLIME,
        actions=[
            answer_yes("slime.utils.accelerator"),
            answer_yes("slime.utils.accelerator.cuda"),
            wrap(
                "slime.utils.arguments:slime_validate_args",
                stay_in_memory,
                needed=all_of(on_cpu_device, mentions("offload_train")),
            ),
        ],
    ),
)
