"""TransformerEngine's layer spec, in plain torch. On with `MCOMPAT_BACKEND=torch`, and on the CPU device.

Megatron's own wrappers, `TELinear` and the rest, are built on torch modules in the place of TransformerEngine's, so
each release keeps its own arguments, parameter names and checkpoint keys. `import transformer_engine` still fails,
Megatron's `HAVE_TE` stays False, and the local spec builds what it does without the patch. An installed
TransformerEngine is hidden.

[The backend's page](backend.md) lists what is covered and what is refused.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mcompat.engine import Action, Function, Journal, Patch, custom, has_parameter, imports, mentions, wrap
from mcompat.engine.selection import TORCH_BACKEND
from mcompat.patches._declare import on
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import ATTENTION_MODULE, Argument
from mcompat.patches.backend._targets import EXTENSION, REPLACEMENTS, SPECS, is_served
from mcompat.patches.backend.imports import serve_imports
from mcompat.versions import installed, matches

_MOE = "megatron.core.transformer.moe"
_USES_WRAPPERS = imports("megatron.core.extensions")
_TAKES_STATES = has_parameter("hidden_states")
_LATENT = "megatron.core.transformer.multi_latent_attention"
_CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
_UTILS = "megatron.core.utils"
_BLOCK = "megatron.core.transformer.transformer_block"
# Modules that import the wrappers only if TransformerEngine imports. In these the names matter to its spec alone.
_USERS = {
    f"{EXTENSION}_spec_provider": ">=0.13",
    SPECS: "",
    "megatron.core.models.gpt.moe_module_specs": "",
    "megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs": ">=0.12",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs": ">=0.16",
    "megatron.core.models.bert.bert_layer_specs": "",
    "megatron.core.models.T5.t5_spec": "",
    "megatron.core.models.common.embeddings.rope_utils": "",
    "megatron.core.models.common.language_module.language_module": ">=0.12",
    ATTENTION_MODULE: ">=0.17",
    _LATENT: "",
    "megatron.core.transformer.multi_token_prediction": ">=0.12",
    f"{_MOE}.moe_layer": "",
    f"{_MOE}.moe_utils": "",
}


def hide_installed(torch: ModuleType, journal: Journal) -> None:
    from mcompat.patches.device.impl import gpu_packages

    gpu_packages.install(journal, ("transformer_engine",))


def build_again(extension: ModuleType, journal: Journal) -> None:
    from mcompat.patches.backend.impl.serving import run_again

    run_again(extension, journal)


def hand_over_names(module: ModuleType, journal: Journal) -> None:
    from mcompat.patches.backend.impl.serving import supply_names

    supply_names(module, journal)


def hand_over_partition(module: ModuleType, journal: Journal) -> None:
    from mcompat.patches.backend.impl import partition

    journal.set(module, "tex", partition)


def pass_version_test(original: Function) -> Function:
    def get_thd_batch_on_this_cp_rank(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.backend.impl.serving import is_te_min_version

        with attribute(sys.modules[_UTILS], "is_te_min_version", is_te_min_version):
            return original(*args, **kwargs)

    return get_thd_batch_on_this_cp_rank


def keep_default_norm(block: ModuleType, journal: Journal) -> None:
    """0.11 and 0.12 take the wrappers' import as proof of TransformerEngine, and give its norm to the local spec."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    # Not undone, since the wrappers' import is not.
    vars(block).update(HAVE_TE=False, LayerNormImpl=block.FusedLayerNorm if installed("apex") else WrappedTorchNorm)
    vars(block).setdefault("WrappedTorchNorm", WrappedTorchNorm)  # a star import finds it there without the backend


def final_norm_to_match(original: Function) -> Function:
    def _get_block_submodules(config: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.backend.impl.specs import with_final_norm

        return with_final_norm(original(config, spec, *args, **kwargs), spec)

    return _get_block_submodules


def check_options(original: Function) -> Function:
    configuration = Argument(original, "config")

    def _get_extra_te_kwargs(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.backend.impl.specs import refuse_options

        refuse_options(configuration.get(args, kwargs))
        return original(*args, **kwargs)

    return _get_extra_te_kwargs


def count_as_installed(original: Function) -> Function:
    def require(requirement: str, *args: Any, **kwargs: Any) -> Any:
        return None if requirement == "transformer_engine" else original(requirement, *args, **kwargs)

    return require


def route_unfused(original: Function) -> Function:
    fused = Argument(original, "fused")

    def function(*args: Any, **kwargs: Any) -> Any:
        return original(*fused.set(args, kwargs, False), **kwargs)

    return function


def run_as_mlp(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return sys.modules["megatron.core.transformer.mlp"].MLP.forward(self, *args, **kwargs)

    return forward


def return_residual(original: Function) -> Function:
    def forward(self: Any, hidden_states: Any) -> Any:
        from mcompat.patches.backend.impl.norms import RMSNorm

        return RMSNorm.forward(self, hidden_states), hidden_states

    return forward


def rotate_latents_unfused(original: Function) -> Function:
    """Megatron's fused kernel for this needs Triton, and before 0.14 misplaces padded sequences."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.config.apply_rope_fusion:
            import torch

            from mcompat.patches.attention.impl.triton_support import has_triton

            self.config.apply_rope_fusion = matches(">=0.14") and has_triton(torch.empty(0, device="cuda").device)

    return __init__


def fuse_interleaved_rope(original: Function) -> Function:
    """The config would ask for TransformerEngine's version."""

    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.rotary_interleaved and self.apply_rope_fusion):
            return original(self, *args, **kwargs)
        with attribute(self, "apply_rope_fusion", False):
            return original(self, *args, **kwargs)

    return __post_init__


def step_fused(original: Function) -> Function:
    def step_with_ready_grads(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.backend.impl.optimizer import fusing

        with fusing(getattr(self, "optimizer", None)):
            return original(self, *args, **kwargs)

    return step_with_ready_grads


def norm_at_once(original: Function) -> Function:
    def local_multi_tensor_l2_norm(chunk_size: int, noop_flag: Any, tensor_lists: Any, *args: Any) -> Any:
        from mcompat.patches.backend.impl.optimizer import l2_norm, on_gpu

        tensors = [tensor for tensors in tensor_lists for tensor in tensors]
        return (l2_norm(tensors), None) if on_gpu(tensors) else original(chunk_size, noop_flag, tensor_lists, *args)

    return local_multi_tensor_l2_norm


def scale_at_once(original: Function) -> Function:
    def local_multi_tensor_scale(chunk_size: int, noop_flag: Any, tensor_lists: Any, scale: Any) -> None:
        from mcompat.patches.backend.impl.optimizer import on_gpu

        if tensor_lists[0] is not tensor_lists[1] or not on_gpu(tensor_lists[0]):
            original(chunk_size, noop_flag, tensor_lists, scale)
        else:
            sys.modules["torch"]._foreach_mul_(tensor_lists[0], scale)

    return local_multi_tensor_scale


def _stepping(name: str) -> Action:
    target = f"megatron.core.optimizer.optimizer:{name}.step_with_ready_grads"
    return wrap(target, step_fused, needed=mentions("step"))


def _router(function: str) -> Action:
    return wrap(f"{_MOE}.moe_utils:{function}", route_unfused, needed=has_parameter("fused"), when=on(">=0.14"))


PATCH = Patch(
    id=TORCH_BACKEND,
    symptom="NameError: name 'TESpecProvider' is not defined",
    when=on(">=0.11"),
    opt_in=True,
    actions=[
        custom("torch", hide_installed, needed=lambda _: installed("transformer-engine") is not None),
        serve_imports(EXTENSION),
        serve_imports(REPLACEMENTS, when=on(">=0.13")),
        custom(EXTENSION, build_again, needed=lambda _: not is_served()),
        *(custom(module, hand_over_names, needed=_USES_WRAPPERS, when=on(range_)) for module, range_ in _USERS.items()),
        wrap(f"{EXTENSION}:_get_extra_te_kwargs", check_options, needed=has_parameter("config")),
        *(
            custom(module, hand_over_partition, needed=lambda module: module.tex is None, when=on(range_))
            for module, range_ in ((_UTILS, ">=0.16"), ("megatron.core.datasets.data_schedule", ">=0.20"))
        ),
        wrap(
            f"{_UTILS}:get_thd_batch_on_this_cp_rank",
            pass_version_test,
            needed=mentions("is_te_min_version"),
            when=on(">=0.16,<0.18"),
        ),
        custom(_BLOCK, keep_default_norm, needed=lambda block: block.HAVE_TE, when=on("<0.13")),
        wrap(f"{_BLOCK}:_get_block_submodules", final_norm_to_match, needed=mentions("LayerNormImpl")),
        wrap(
            "megatron.core.models.backends:require", count_as_installed, needed=mentions("HAVE_TE"), when=on(">=0.20")
        ),
        wrap(f"{EXTENSION}:TEFusedMLP.forward", run_as_mlp, needed=_TAKES_STATES, when=on(">=0.13")),
        wrap(f"{EXTENSION}:TEFusedResidualRMSNorm.forward", return_residual, needed=_TAKES_STATES, when=on(">=0.17")),
        wrap(f"{_LATENT}:MultiLatentAttention.__init__", rotate_latents_unfused, needed=has_parameter("config")),
        wrap(
            f"{_CONFIG}.__post_init__", fuse_interleaved_rope, needed=mentions("rotary_interleaved"), when=on(">=0.12")
        ),
        _router("topk_routing_with_score_function"),
        _router("compute_routing_scores_for_aux_loss"),
        _router("switch_load_balancing_loss_func"),
        _stepping("MixedPrecisionOptimizer"),
        _stepping("FP32Optimizer"),
        wrap(f"{_UTILS}:local_multi_tensor_l2_norm", norm_at_once, needed=has_parameter("tensor_lists")),
        wrap(f"{_UTILS}:local_multi_tensor_scale", scale_at_once, needed=has_parameter("tensor_lists")),
    ],
)
