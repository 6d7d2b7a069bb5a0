"""The backend's modules and functions, under the names by which Megatron and the frameworks ask for them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from mcompat.patches.backend.impl import (
    activations,
    attention,
    cross_entropy,
    grouped,
    linear,
    norms,
    permutation,
    rope,
)
from mcompat.patches.backend.impl.base import TransformerEngineModule, not_implemented


def _module(**names: Any) -> Any:
    module = ModuleType("mcompat's torch backend")
    vars(module).update(names)
    return module


def _absent(name: str) -> type:
    """Serves as a base class or an annotation, and refuses to be built."""
    return type(name, (), {"__new__": lambda *args, **kwargs: not_implemented(f"TransformerEngine's {name}")})


def _absent_names(names: str, **present: Any) -> Any:
    return _module(**{name: _absent(name) for name in names.split()}, **present)


def _unquantized(enabled: bool = True, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return not_implemented("FP8 and FP4") if enabled else nullcontext()


class FP8GlobalStateManager:
    AUTOCAST_DEPTH = 0

    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    @staticmethod
    def reset() -> None:
        """There is no state."""


def checkpoint(function: Any, *args: Any, distribute_saved_activations: bool = False, **kwargs: Any) -> Any:
    from megatron.core import tensor_parallel

    for name in ("get_rng_state_tracker", "tp_group", "use_reentrant"):  # Megatron's own are used
        kwargs.pop(name, None)
    return tensor_parallel.checkpoint(lambda *inputs: function(*inputs, **kwargs), distribute_saved_activations, *args)


_OPERATIONS = "Sequential FusibleOperation BasicLinear Bias LayerNorm RMSNorm GroupedLinear"
_ROUTER = "fused_compute_score_for_moe_aux_loss fused_moe_aux_loss fused_topk_with_score_function"
_LAYERS = {
    "Linear": linear.Linear,
    "LayerNormLinear": linear.LayerNormLinear,
    "GroupedLinear": grouped.GroupedLinear,
    "LayerNorm": norms.LayerNorm,
    "RMSNorm": norms.RMSNorm,
    "DotProductAttention": attention.DotProductAttention,
}

PACKAGE = _module(
    __version__="2.10.0",  # the release whose arguments these take
    common=_module(recipe=_absent_names("DelayedScaling")),
    pytorch=_module(
        **_LAYERS,
        attention=_module(
            apply_rotary_pos_emb=rope.apply_rotary_pos_emb,
            FusedRoPEFunc=rope.FusedRoPEFunc,
            rope=_module(apply_rotary_pos_emb=rope.apply_rotary_pos_emb),
        ),
        cross_entropy=_module(parallel_cross_entropy=cross_entropy.parallel_cross_entropy),
        distributed=_absent_names("CudaRNGStatesTracker", checkpoint=checkpoint),
        fp8=_module(
            FP8GlobalStateManager=FP8GlobalStateManager, fp8_autocast=_unquantized, fp8_model_init=_unquantized
        ),
        module=_module(**_LAYERS, base=_module(TransformerEngineBaseModule=TransformerEngineModule)),
        ops=_absent_names(_OPERATIONS, **activations.BY_NAME),
        permutation=permutation,
        router=_absent_names(_ROUTER),
    ),
)
