"""Megatron's blocks, layers, attention and MLPs take the keywords of every release.

A framework's own block or subclass passes on what its own release hands it. Each keyword that the installed release
lacks is accepted at the value that turns its feature off, and refused otherwise. `name` only selects a quantization
recipe, which those releases find without it, and attention and dense MLPs never read `is_mtp_layer`. `padding_mask` is
treated as in [`forward-padding-mask`](#forward-padding-mask).

From 0.21 the transformer and Mamba layers take `hidden_states` by position only. Frameworks' own blocks pass it by
name, as Megatron's did, and now may again.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, signature_of, wrap
from mcompat.patches._declare import ANY, Neutral, drop_neutral, on
from mcompat.patches.model.padding_mask import accept_padding_mask

_BLOCK, _LAYER, _ATTENTION, _SELF, _LATENT, _MLA, _MLP, _MOE, _SHARED = (
    f"megatron.core.transformer.{name}"
    for name in (
        "transformer_block:TransformerBlock",
        "transformer_layer:TransformerLayer",
        "attention:Attention",
        "attention:SelfAttention",
        "multi_latent_attention:MultiLatentAttention",
        "multi_latent_attention:MLASelfAttention",
        "mlp:MLP",
        "moe.moe_layer:MoELayer",
        "moe.shared_experts:SharedExpertMLP",
    )
)


def _none(since: str, *names: str) -> dict[str, Neutral]:
    return dict.fromkeys(names, Neutral((None,), since))


_NAME = {"name": Neutral(ANY, "0.18")}
_UNREAD = {**_NAME, "is_mtp_layer": Neutral(ANY, "0.20")}
_EXPERTS = {**_NAME, "is_mtp_layer": Neutral((False,), "0.17"), **_none("0.20", "hash_moe_layer_threshold")}
_OFFSET = _none("0.17", "pp_layer_offset")
_COS_SIN = _none("0.15", "rotary_pos_cos_sin")

# Each target, its keywords, and the releases that lack some of them.
_TARGETS = (
    (f"{_BLOCK}.__init__", {"name": Neutral(ANY, "0.20")}, "<0.20"),
    (f"{_LAYER}.__init__", {**_EXPERTS, **_OFFSET, "add_layer_offset": Neutral((True,), "0.17")}, "<0.20"),
    *((f"{cls}.__init__", {**_UNREAD, **_OFFSET}, "<0.20") for cls in (_ATTENTION, _SELF, _LATENT, _MLA)),
    (f"{_MLP}.__init__", {**_UNREAD, **_none("0.20", "hash_moe_layer_threshold")}, ""),
    (f"{_MOE}.__init__", _EXPERTS, "<0.20"),
    (f"{_SHARED}.__init__", _NAME, "<0.18"),
    (f"{_BLOCK}.forward", {**_COS_SIN, **_none("0.17", "extract_layer_indices")}, "<0.17"),
    (f"{_LAYER}.forward", {**_COS_SIN, **_none("0.20", "input_ids")}, "<0.20"),
    *((f"{cls}.forward", _COS_SIN, "<0.15") for cls in (_ATTENTION, _LATENT)),
    (f"{_MLP}.forward", {"padding_mask": Neutral(ANY, "0.16")}, "<0.16"),
    (f"{_MOE}.forward", _none("0.20", "input_ids", "packed_seq_params"), "<0.20"),
)
_MASKED = [f"{cls}.forward" for cls in (_BLOCK, _LAYER, _MOE)]
_BASE_LAYER = "megatron.core.transformer.transformer_layer:_TransformerLayer"
_BY_POSITION = (
    f"{_BASE_LAYER}.forward",
    f"{_BASE_LAYER}._forward_attention",
    "megatron.core.ssm.mamba_layer:MambaLayer.forward",
)


def accept_groups(original: Function) -> Function:
    takes_group = "tp_group" in signature_of(original).parameters

    def __init__(*args: Any, **kwargs: Any) -> None:
        # The bundle's other groups serve only features that came with the keyword.
        bundle, group = kwargs.pop("pg_collection", None), kwargs.pop("tp_group", None)
        if group is None:
            group = getattr(bundle, "tp", None)
        if group is not None and takes_group:
            kwargs["tp_group"] = group
        elif group is not None:
            from mcompat.patches.groups.impl.defaults import default_group, same_group

            if not same_group(group, default_group("tp")):
                refuse("An MLP on a tensor-parallel group of its own", since="0.13")
        original(*args, **kwargs)

    return __init__


def accept_by_name(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and "hidden_states" in kwargs:
            args = (kwargs.pop("hidden_states"),)
        return original(self, *args, **kwargs)

    return method


def is_by_position(method: Function) -> bool:
    parameter = signature_of(method).parameters.get("hidden_states")
    return parameter is not None and parameter.kind is parameter.POSITIONAL_ONLY


PATCH = Patch(
    id="layer-keywords",
    symptom="TypeError: _TransformerLayer.forward() missing 1 required positional argument: 'hidden_states'",
    when=on(">=0.11"),
    actions=[
        *(drop_neutral(*row) for row in _TARGETS),
        *(
            wrap(each, accept_padding_mask, needed=lacks_parameter("padding_mask"), when=on("<0.16"))
            for each in _MASKED
        ),
        wrap(f"{_MLP}.__init__", accept_groups, needed=lacks_parameter("pg_collection"), when=on("<0.20")),
        *(wrap(target, accept_by_name, needed=is_by_position, when=on(">=0.21")) for target in _BY_POSITION),
    ],
    covers=[f"{target}(hidden_states)" for target in _BY_POSITION],
    refuses=[
        *(f"{target.removesuffix('.__init__')}({keyword})" for target, keywords, _ in _TARGETS for keyword in keywords),
        *(f"{target}(padding_mask)" for target in _MASKED),
        *(f"{_MLP}({keyword})" for keyword in ("pg_collection", "tp_group")),
    ],
)
