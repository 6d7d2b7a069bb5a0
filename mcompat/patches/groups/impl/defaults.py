"""The default process groups, by their names in a bundle."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.patches.pipeline.impl.position import parallel_state

_WITH_CP = {"with_context_parallel": True}
# Each group's getters in `parallel_state`, newest first, with their arguments.
_GETTERS: dict[str, list[tuple[str, dict[str, bool]]]] = {
    "tp": [("get_tensor_model_parallel_group", {})],
    "pp": [("get_pipeline_model_parallel_group", {})],
    "mp": [("get_model_parallel_group", {})],
    "embd": [("get_embedding_group", {})],
    "pos_embd": [("get_position_embedding_group", {})],
    "cp": [("get_context_parallel_group", {})],
    "tp_cp": [("get_tensor_and_context_parallel_group", {})],
    "hcp": [("get_hierarchical_context_parallel_groups", {})],
    "ep": [("get_expert_model_parallel_group", {})],
    "expt_tp": [("get_expert_tensor_parallel_group", {})],
    "tp_ep": [("get_expert_tensor_and_model_parallel_group", {})],
    "tp_ep_pp": [("get_expert_tensor_model_pipeline_parallel_group", {})],
    "tp_dp_cp": [("get_tensor_and_data_parallel_group", _WITH_CP)],
    "dp": [("get_data_parallel_group", {})],
    "dp_cp": [("get_data_parallel_group", _WITH_CP)],
    "expt_dp": [("get_expert_data_parallel_group", {})],
    "intra_dp_cp": [("get_data_parallel_group", {**_WITH_CP, "partial_data_parallel": True})],
    "intra_expt_dp": [
        ("get_expert_data_parallel_group", {"partial_expert_data_parallel": True}),
        ("get_expert_data_parallel_group", {}),
    ],
    "inter_dist_opt": [
        ("get_inter_distributed_optimizer_instance_group", {}),
        ("get_inter_partial_data_parallel_group", {}),
    ],
    "intra_dist_opt": [("get_intra_distributed_optimizer_instance_group", {})],
}
NAMES = tuple(_GETTERS)


def default_group(name: str) -> Any:
    """None where this rank has no such group."""
    for getter, arguments in _GETTERS[name]:
        try:
            return getattr(parallel_state(), getter)(**arguments)
        except (AttributeError, TypeError):  # not this release's spelling
            continue
        except AssertionError:
            break
    return None


def groups_in(bundle: Any) -> dict[str, Any]:
    """The groups that were set. A bundle's fields have no defaults."""
    names = {*NAMES, *getattr(bundle, "__dataclass_fields__", ())}
    return {name: group for name, group in vars(bundle).items() if name in names}


def _members(group: Any) -> Any:
    if isinstance(group, list):
        return [_members(one) for one in group]
    if not isinstance(group, torch.distributed.ProcessGroup) or group.size() == 1:
        return []  # nobody to talk to
    return torch.distributed.get_process_group_ranks(group)


def same_group(left: Any, right: Any) -> bool:
    """Whether a collective over either gives the same result."""
    return left is right or bool(_members(left) == _members(right))


def custom_groups(bundle: Any) -> list[str]:
    """The names of the groups in `bundle` that differ from the default ones."""

    def default(name: str) -> Any:
        # Any other group is newer than the old bundles, so the release's own collection knows it.
        return default_group(name) if name in _GETTERS else getattr(bundle.use_mpu_process_groups([name]), name)

    return [name for name, group in groups_in(bundle).items() if not same_group(group, default(name))]
