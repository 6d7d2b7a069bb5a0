"""The steps that turn one release's layout into another's."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from mcompat.distcp import allow_list, archive, extra_state, optimizers, remainders
from mcompat.distcp.optimizers import (
    BUCKETS,
    BUFFER_TYPE,
    FLATTENED,
    FLATTENED_BUCKETS,
    FORMAT,
    MAIN_WEIGHTS,
    PARAMETER_STATE,
    UNFLATTENED,
    Node,
)
from mcompat.distcp.pickles import symbol
from mcompat.distcp.plan import Plan, PlannedTensor
from mcompat.distcp.releases import name_of

_RESAVE = "Load it there with mcompat, which has the model to go by, and save it again"
_OWN_OBJECT = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.(?P<name>\w+)/shard_0_1")
# What the loaders of 0.14 to 0.18 add to `weights_only`, leaving out numpy, whose names depend on its version.
_MEGATRON_ALLOWS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|pathlib\.PosixPath"
    r"|megatron\.core\.(enums\.ModelType|rerun_state_machine\.\w+|transformer\.enums\.(AttnBackend|\w*CudaGraph\w+))"
)


def _nodes(plan: Plan) -> list[Node]:
    return [node for _, chain in optimizers.find(plan.source.common) for node in chain]


def _content_metadata(plan: Plan) -> dict[str, Any]:
    content = plan.source.common.get("content_metadata")
    return content if isinstance(content, dict) else {}


def _own_objects(plan: Plan, *names: str) -> list[str]:
    return [key for key in plan.objects if (match := _OWN_OBJECT.fullmatch(key)) and match["name"] in names]


def _container(plan: Plan) -> None:
    if plan.source.embeds_common and plan.target < (0, 19):
        plan.changed("the common state moves to common.pt")
    if plan.source.index.name.endswith(".MCoreMetadata") and plan.target < (0, 15):
        plan.changed("the index becomes a plain Metadata")
    names = plan.source.common_archive.names
    for name in sorted(names & allow_list.INTRODUCED.keys()):
        if plan.target < allow_list.INTRODUCED[name]:
            plan.refuse(f"its common state holds a {name}, which starts in {name_of(allow_list.INTRODUCED[name])}")
    guarded = [name for name in allow_list.beyond_torch(names) if not _MEGATRON_ALLOWS.fullmatch(name)]
    if guarded and (0, 14) <= plan.target < (0, 19):
        plan.notes.append(
            f"common.pt names {', '.join(guarded)}; the loader may need torch.serialization.add_safe_globals"
        )
    if _content_metadata(plan).get("singleton_local_shards") and plan.target < (0, 14):
        plan.refuse("it was saved with singleton_local_shards, whose keys start in 0.14")


def _with_state(key: str, state: str) -> str:
    match = PARAMETER_STATE.fullmatch(key)
    return key if match is None else key[: match.start("state")] + state + key[match.end("state") :]


def _relabel(plan: Plan, old: str, new: str) -> None:
    for node in _nodes(plan):
        if node.get(FORMAT) == old:
            node[FORMAT] = new
            node.pop("param_state", None)  # only copies of the step count, numbered as the old format numbers them
            plan.changed(f"the optimizer state changes from {old} to {new}")


def _flattened_source(plan: Plan, only_flattened: bool) -> None:
    names = {}
    for key, tensor in plan.source.tensors.items():
        match, is_flattened = PARAMETER_STATE.fullmatch(key), tensor.unflattened_shape is not None
        if match and only_flattened and not is_flattened and not plan.source.has_shape_records:
            plan.refuse(f"the shape of {key} was lost in saving, and its weights are not there. {_RESAVE}")
        if is_flattened and not plan.source.has_shape_records:
            plan.changed("the shapes that torch 2.9 dropped are restored")
        if plan.target < (0, 16):
            continue
        if is_flattened:
            weights = plan.source.tensors.get(match["parameter"]) if match else None
            if weights and weights.shape != tensor.shape:
                plan.refuse(f"{key} has the shape {tensor.shape}, and its parameter {weights.shape}")
            plan.tensors[key] = PlannedTensor.unflattened(tensor)
            plan.changed("flattened shards get their real shapes")
        if match and match["state"] == MAIN_WEIGHTS[FLATTENED] and (is_flattened or only_flattened):
            names[key] = _with_state(key, MAIN_WEIGHTS[UNFLATTENED])
    if plan.target >= (0, 16):
        plan.rename(names)
        _relabel(plan, FLATTENED, UNFLATTENED)


def _unflattened_source(plan: Plan) -> None:
    if _content_metadata(plan).get("singleton_local_shards"):
        if plan.target < (0, 15):
            plan.refuse(f"with singleton_local_shards, optimizer state needs {UNFLATTENED}, which starts in 0.15")
        return
    names = {}
    for key, tensor in plan.source.tensors.items():
        main = _with_state(key, MAIN_WEIGHTS[UNFLATTENED])
        if PARAMETER_STATE.fullmatch(key) and main in plan.source.keys:
            plan.tensors[key] = PlannedTensor.flattened(tensor)
            names[main] = _with_state(key, MAIN_WEIGHTS[FLATTENED])
    plan.rename(names)
    _relabel(plan, UNFLATTENED, FLATTENED)


def _optimizer_format(plan: Plan) -> None:
    kinds = {optimizers.kind_of(node) for node in _nodes(plan)}
    for kind in kinds - {*optimizers.FORMATS, optimizers.PLAIN, optimizers.MIXED_PRECISION}:
        plan.refuse(f"its optimizer state is in the unknown format {kind!r}")
    lacking = BUCKETS if plan.target < (0, 15) else FLATTENED_BUCKETS
    if lacking in kinds:
        plan.refuse(f"that release lacks {lacking}, and buckets do not name their parameters. {_RESAVE}")
    _flattened_source(plan, only_flattened=kinds == {FLATTENED})
    if UNFLATTENED in kinds and plan.target < (0, 16):
        _unflattened_source(plan)
    # Megatron's training loop, and the frameworks, look here for the format to ask for.
    written = {node[FORMAT] for node in _nodes(plan) if FORMAT in node}
    if len(written) == 1 and (plan.target >= (0, 13) or _content_metadata(plan)):
        plan.source.common["content_metadata"] = {**_content_metadata(plan), optimizers.METADATA_FORMAT: written.pop()}


def _buffer_types(plan: Plan, grad_dtype: str | None) -> None:
    """0.20 left the gradients' type out of the name of a buffer."""
    common, wants_old = plan.source.common, plan.target < (0, 20)
    if not wants_old and optimizers.means_old_buffer_types(common.get("checkpoint_version")):
        return  # the target translates these itself

    def gradient_of(parameter: str) -> str:
        if parameter != "float32" and grad_dtype is None:
            plan.refuse(f"its {parameter} buckets do not record their gradients' type; give it with --grad-dtype")
        return grad_dtype if grad_dtype and parameter != "float32" else "float32"

    def in_key(match: re.Match[str]) -> str:
        if match["new"] and wants_old:
            return f"(torch.{match['new']}, torch.{gradient_of(match['new'])})"
        return f"param_torch:{match['old']}" if match["old"] and not wants_old else match[0]

    def in_value(value: Any) -> None:
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            in_value(item)
        for key in list(value) if isinstance(value, dict) else ():
            if wants_old and isinstance(key, str) and key.startswith("param_torch:"):
                dtype = key.partition(":")[2]
                value[symbol("torch", dtype), symbol("torch", gradient_of(dtype))] = value.pop(key)
            elif not wants_old and isinstance(key, tuple):
                value["param_" + key[0].name.replace(".", ":")] = value.pop(key)
            else:
                continue
            plan.changed("the buckets' types are respelled")
            if wants_old and "checkpoint_version" in common:
                common["checkpoint_version"] = 3.0

    plan.rename({key: BUFFER_TYPE.sub(in_key, key) for key in plan.tensors})
    for key in _own_objects(plan, "per_bucket_numel", "per_bucket_numel_unpadded", "param_state"):
        in_value(plan.edit(key))


def _chain_prefixes(plan: Plan) -> None:
    """From 0.14 a chain may save without `chained_N.`; earlier releases always ask for it."""
    chains = [chain for _, chain in optimizers.find(plan.source.common) if len(chain) > 1]
    matches = [match for key in plan.tensors if (match := PARAMETER_STATE.fullmatch(key)) and not match["chain"]]
    if plan.target >= (0, 14) or not chains or not _content_metadata(plan).get("chained_optim_avoid_prefix"):
        return
    if len(chains) > 1 or len(chains[0]) > 2:
        plan.refuse(f"its keys do not say which of the chained optimizers they belong to. {_RESAVE}")
    names = {}
    for match in matches:
        member = int(".experts." in match["parameter"])
        names[match[0]] = f"{match['scope']}chained_{member}.{match[0][match.end('scope') :]}"
        plan.changed("the chained optimizers' keys get their prefixes")
    plan.rename(names)
    _content_metadata(plan)["chained_optim_avoid_prefix"] = False


def _group(plan: Plan, group: dict[str, Any]) -> None:
    """From 0.16 a group states its own learning rate, where it had a factor or a flag."""
    if group.get("is_dsa_indexer") and plan.target < (0, 21):
        plan.refuse(f"the indexer has a parameter group of its own, as it does only from 0.21. {_RESAVE}")
    if plan.target < (0, 21):
        group.pop("is_dsa_indexer", None)
    if plan.target < (0, 16):
        if not group.pop("default_config", True) or {"start_wd", "end_wd"} & group.keys():
            plan.refuse(f"the parameter group with max_lr={group.get('max_lr')} has a schedule of its own. {_RESAVE}")
    elif "default_config" not in group:
        factor = group.get("lr_mult", 1.0)
        group["default_config"] = factor == 1 and not group.get("is_decoupled_lr")
        if not group["default_config"]:
            group.update({key: group[key] * factor for key in ("max_lr", "min_lr") if group.get(key)})
            group.update(lr_mult=1.0, is_decoupled_lr=False)
            plan.changed("lr_mult and is_decoupled_lr become each group's own learning rate")
    if plan.target >= (0, 21):
        group.setdefault("is_dsa_indexer", False)


def _param_groups(plan: Plan) -> None:
    states = [optimizers.inner_state(node) for node in _nodes(plan)]
    for state in [*states, *(plan.edit(key)[0] for key in _own_objects(plan, "optimizer"))]:
        groups = state.get("param_groups", [])
        for group in groups:
            _group(plan, group)
        identities = {tuple(map(group.get, optimizers.GROUP_IDENTITY)) for group in groups}
        if (0, 13) <= plan.target < (0, 19) and len(identities) < len(groups):
            plan.refuse(
                "it has parameter groups that differ only in their learning rate, which that release mixes up "
                "unless mcompat is imported"
            )


def _main_weights(plan: Plan) -> None:
    """The unpatched releases resume remainders only from int16, and only from 0.14 on."""
    kinds = {optimizers.kind_of(node) for node in _nodes(plan)}
    if remainders.holds_remainders(plan.source):
        is_int16 = any(tensor.dtype == "int16" for tensor in plan.source.tensors.values())
        if not is_int16 or plan.target < (0, 14) or (FLATTENED in kinds and plan.target >= (0, 16)):
            plan.refuse(f"it holds remainders of the main weights, which that release would misread. {_RESAVE}")
        plan.notes.append("it holds remainders: without mcompat, only the precision-aware optimizer may load it")
    elif any(optimizers.at(node, (optimizers.RECORD, "remainders")) for node in _nodes(plan)):
        plan.notes.append("without mcompat, the precision-aware optimizer needs store_param_remainders=False for it")


def _extra_states(plan: Plan) -> None:
    firsts = [plan.source.objects[key] for key in extra_state.stored(plan.source).values()]
    if plan.target < (0, 17) and any(b"safe_load_from_bytes" in source.read() for source in firsts):
        plan.refuse(f"its FP8 state names safe_load_from_bytes, which starts in 0.17. {_RESAVE}")
    if plan.target >= (0, 15):
        return
    for key, source in plan.source.objects.items():
        attention = key.replace("attention.linear_proj._extra_state/", "attention.core_attention._extra_state/")
        # Megatron's own layers save None, and TransformerEngine's a tensor.
        if attention not in plan.source.objects and (beside := archive.read(source)).value != [None]:
            members = {name: member for name, member in beside.members.items() if not name.startswith("data/")}
            plan.objects[attention] = dataclasses.replace(beside, value=[None], members=members)
            plan.changed("TransformerEngine's attention gets the empty extra state that it asks for")


def translate(plan: Plan, grad_dtype: str | None = None) -> Plan:
    _container(plan)
    _main_weights(plan)
    _extra_states(plan)
    _optimizer_format(plan)
    _buffer_types(plan, grad_dtype)
    _chain_prefixes(plan)
    _param_groups(plan)
    return plan
