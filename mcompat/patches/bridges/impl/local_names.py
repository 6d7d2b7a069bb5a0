"""The names that TransformerEngine's layers give to the parameters of Megatron's own layers."""

from __future__ import annotations

import re

_EXPERT = re.compile(r"(?<=\.experts\.)local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$")
_NORM = re.compile(r"(?<=\.)(\w+_layernorm)\.(weight|bias)$")
_FUSED_INTO = {
    "input_layernorm": "self_attention.linear_qkv",
    "pre_mlp_layernorm": "mlp.linear_fc1",
    "q_layernorm": "linear_q_up_proj",  # these two in multi-latent attention
    "kv_layernorm": "linear_kv_up_proj",
}


def grouped_name(name: str) -> str | None:
    """For a parameter of one expert, its name in a grouped layer."""
    match = _EXPERT.search(name)
    return f"{name[: match.start()]}{match[2]}{match[1]}" if match else None


def fused_name(name: str) -> str | None:
    """For a parameter of a norm, its name inside the linear layer that follows the norm."""
    match = _NORM.search(name)
    if match is None or match[1] not in _FUSED_INTO:
        return None
    return f"{name[: match.start()]}{_FUSED_INTO[match[1]]}.layer_norm_{match[2]}"


def shift_expert(name: str, first: int) -> str:
    """Count the expert in `name` from `first`."""
    return _EXPERT.sub(lambda match: f"local_experts.{first + int(match[1])}.{match[2]}", name)
