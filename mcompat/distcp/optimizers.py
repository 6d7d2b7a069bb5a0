"""How Megatron's optimizers appear in a state dictionary and in a checkpoint's keys."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

Node = dict[Any, Any]  # one optimizer's part of a state dictionary
Place = tuple[Any, ...]  # the keys that lead to it

FORMAT = "param_state_sharding_type"
METADATA_FORMAT = "distrib_optim_sharding_type"
RECORD = "mcompat_groups"  # which parameters each group held

# The distributed optimizer's formats. These two name each parameter, and so load on any parallel layout.
FLATTENED = "fully_sharded_model_space"
UNFLATTENED = "fully_reshardable"
# These hold the gradient buffers as they lie in memory, so only the data-parallel size may change.
BUCKETS = "dp_reshardable"
FLATTENED_BUCKETS = "fully_sharded_bucket_space"
GATHERED = "dp_zero_gather_scatter"

BY_PARAMETER = (FLATTENED, UNFLATTENED)
FORMATS = (*BY_PARAMETER, BUCKETS, FLATTENED_BUCKETS, GATHERED)
MAIN_WEIGHTS = {FLATTENED: "fp32_param", UNFLATTENED: "param"}

PLAIN = "plain"
MIXED_PRECISION = "plain, mixed precision"
MAIN_GROUPS = "fp32_from_fp16_params"

GROUP_IDENTITY = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")  # all that 0.18 tells groups apart by

_START = r"(?P<scope>.*?)(?P<chain>chained_\d+\.)?optimizer\."
OPTIMIZER_KEY = re.compile(_START + r"(?P<rest>(state|distributed)\..*)")
PARAMETER_STATE = re.compile(_START + r"state\.(?P<state>\w+)\.(?P<parameter>.*)")
# A buffer's type is "(torch.bfloat16, torch.float32)" up to 0.19, with its gradients', then "param_torch:bfloat16".
BUFFER_TYPE = re.compile(r"(?<=\.dtype_)(\(torch\.(?P<old>\w+), torch\.\w+\)|param_torch:(?P<new>\w+))(?=\.)")


def means_old_buffer_types(checkpoint_version: Any) -> bool:
    """Whether 0.20, when told this version, asks for the keys of 0.19."""
    return isinstance(checkpoint_version, (int, float)) and checkpoint_version < 3.1


def kind_of(node: Any) -> str | None:
    """A distributed optimizer's format, `PLAIN` or `MIXED_PRECISION`; None for anything else."""
    if not isinstance(node, dict):
        return None
    if isinstance(node.get(FORMAT), str):
        return str(node[FORMAT])
    if _is_torch_state(node):
        return PLAIN
    return MIXED_PRECISION if _is_torch_state(node.get("optimizer")) else None


def _is_torch_state(node: Any) -> bool:
    groups = node.get("param_groups") if isinstance(node, dict) else None
    return bool(groups) and isinstance(groups, list) and all(isinstance(g, dict) and "wd_mult" in g for g in groups)


def chain_in(value: Any) -> list[Node]:
    """The optimizers in what one `sharded_state_dict` call gave: one, the members of a chain, or none."""
    if kind_of(value):
        return [value]
    members: list[Node] = []
    while isinstance(value, dict) and kind_of(value.get(len(members))):
        members.append(value[len(members)])
    return members


def find(state: Any, place: Place = ()) -> Iterator[tuple[Place, list[Node]]]:
    """Each optimizer or chain of optimizers in a state dictionary."""
    chain = chain_in(state)
    # Without its main weights, as in the common state, such a node looks like any dictionary that holds an optimizer.
    if chain and not (chain[0] is state and kind_of(state) == MIXED_PRECISION and MAIN_GROUPS not in state):
        yield place, chain
    elif isinstance(state, (dict, list)):
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            yield from find(value, (*place, key))


def at(state: Any, place: Place) -> Any:
    """The value at `place`, or None."""
    for key in place:
        try:
            state = state[key]
        except (LookupError, TypeError):
            return None
    return state


def inner_state(node: Node) -> Node:
    """The part of a node that holds `param_groups`. It is empty if that part is saved as a separate object."""
    inner = node if kind_of(node) == PLAIN else node.get("optimizer")
    return inner if isinstance(inner, dict) else {}


def describe(place: Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)
