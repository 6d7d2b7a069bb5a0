"""Loading the state of the CPU-offloading optimizer mishandles parameters that are already fp32.

0.12 to 0.19 raise `KeyError` for them. 0.20 skips them, which leaves an offloaded copy at its old value, to overwrite
the loaded one at the next step. As on 0.21, each gets its saved master value.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap

OPTIMIZER = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer"


def include_fp32(original: Function) -> Function:
    def _update_fp32_params_by_new_state(self: Any) -> None:
        state, copies = self.state, self.param_to_fp32_param
        self.state = {param: entry for param, entry in state.items() if param in copies or "master_param" in entry}
        if any(param not in copies and self.param_to_inner_param[param] is not param for param in self.state):
            corrected(PATCH.id, "offloaded fp32 parameters would not get their saved values")
        self.param_to_fp32_param = self.param_to_inner_param
        try:
            original(self)
        finally:
            self.state, self.param_to_fp32_param = state, copies

    return _update_fp32_params_by_new_state


PATCH = Patch(
    id="offload-fp32-parameters",
    symptom="KeyError: Parameter containing: ... in HybridDeviceOptimizer._update_fp32_params_by_new_state",
    when={"megatron-core": ">=0.12,<0.21"},
    kind="correction",
    actions=[
        wrap(
            f"{OPTIMIZER}._update_fp32_params_by_new_state", include_fp32, needed=not_(mentions("param_to_inner_param"))
        )
    ],
)
