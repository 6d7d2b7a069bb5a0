"""What has no setting, and is put right in the model once it is built."""

from __future__ import annotations

from typing import Any

from mcompat.engine import corrected

_LATENT_EPSILON = 1e-6  # transformers and the models' own code give these norms their default, whatever the config says
_LATENT_NORMS = ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj")


def set_epsilons(model: Any, is_latent: bool, patch_id: str) -> None:
    """megatron-bridge leaves the norms that follow Gemma's and EXAONE's blocks at TransformerEngine's default."""
    for name, module in model.named_modules():
        leaf = name.rpartition(".")[2]
        if leaf == "post_layernorm" and name.startswith("decoder."):
            wanted = model.config.layernorm_epsilon
        elif is_latent and leaf in _LATENT_NORMS:
            wanted = _LATENT_EPSILON
        else:
            continue
        if getattr(module, "eps", wanted) != wanted:
            corrected(patch_id, f"some norms would have an epsilon of {module.eps}, and not transformers' {wanted}")
            module.eps = wanted
