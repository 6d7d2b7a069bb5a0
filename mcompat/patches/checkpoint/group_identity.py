"""On 0.16 to 0.18, `load_state_dict` cannot tell apart parameter groups that differ only in their learning rate.

`decoupled_lr` and `config_overrides` make such groups. The distributed optimizer gives them all the last one's rate,
**without an error**, and the plain optimizers fail. When the saved groups are in the optimizer's order, as they are
after `dist_checkpointing.load`, the patch keeps each with its own. 0.19 has the fix.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, always, wrap

_TAGGED = "is_decoupled_lr"


def _identities(groups: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    return [tuple(map(group.get, ("wd_mult", "lr_mult", "is_expert_parallel", _TAGGED))) for group in groups]


def keep_groups_apart(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        live = self.optimizer.param_groups if self.optimizer is not None else []
        identities = _identities(live)
        if len(set(identities)) == len(live):
            return original(self, state_dict)
        saved = state_dict.get("optimizer", state_dict).get("param_groups", [])
        if _identities(saved) != identities:
            return original(self, state_dict)
        # While Megatron matches them, each group's position is a part of its identity.
        for groups in (live, saved):
            for position, group in enumerate(groups):
                group[_TAGGED] = (position, identities[position][-1])
        try:
            return original(self, state_dict)
        finally:
            for groups in (live, saved, self.optimizer.param_groups):
                for group, identity in zip(groups, identities, strict=True):
                    group[_TAGGED] = identity[-1]

    return load_state_dict


PATCH = Patch(
    id="checkpoint-group-identity",
    symptom="Parameter groups have another group's learning rate after load_state_dict",
    when={"megatron-core": ">=0.16,<0.19"},
    actions=[
        wrap(f"megatron.core.optimizer.{optimizer}.load_state_dict", keep_groups_apart, needed=always)
        for optimizer in (
            "optimizer:FP32Optimizer",
            "optimizer:Float16OptimizerWithFloat16Params",
            "distrib_optimizer:DistributedOptimizer",
        )
    ],
)
