"""What the backend does to a spec and asks of a config."""

from __future__ import annotations

import dataclasses
import sys
from functools import partial
from typing import Any

from mcompat.patches.backend._targets import EXTENSION
from mcompat.patches.backend.impl.base import TransformerEngineModule, not_implemented

_NOT_IMPLEMENTED = (
    *("fp8", "fp4", "fp8_param", "fp4_param", "quant_recipe", "use_kitchen"),
    *("tp_comm_overlap", "symmetric_ar_type", "delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
    *("cpu_offloading", "fine_grained_activation_offloading", "moe_paged_stash", "batch_invariant_mode"),
    *("enable_cuda_graph", "external_cuda_graph", "cuda_graph_impl", "use_te_rng_tracker"),
)
_NOT_FOR_EXPERTS = (
    *("use_transformer_engine_op_fuser", "moe_use_grouped_tensor"),
    *("moe_single_grouped_weight", "moe_single_grouped_bias"),
)


def refuse_options(config: Any) -> None:
    for name in (*_NOT_IMPLEMENTED, *(_NOT_FOR_EXPERTS if getattr(config, "num_moe_experts", None) else ())):
        value = getattr(config, name, None)
        if value and value != "none":
            not_implemented(f"{name}={value!r}")


def _uses_backend(spec: Any) -> bool:
    if isinstance(spec, type):
        return issubclass(spec, TransformerEngineModule)
    if isinstance(spec, partial):
        return any(map(_uses_backend, (spec.func, *spec.args, *spec.keywords.values())))
    return dataclasses.is_dataclass(spec) and any(map(_uses_backend, vars(spec).values()))


def with_final_norm(block: Any, spec: Any) -> Any:
    """A block made from one layer's spec ends in TransformerEngine's norm if that layer has any of its modules."""
    if block is not spec and block is not getattr(spec, "submodules", None) and _uses_backend(spec):
        block.layer_norm = sys.modules[EXTENSION].TENorm
    return block
