"""The functions that make layer specs gain keywords in most releases, and lose `moe_use_legacy_grouped_gemm` in 0.17.

Each takes every other release's keywords at the value that turns the feature off, and refuses any other. They stay out
of the signatures, where frameworks look for the features. Positional arguments are not translated.
"""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.patches._declare import Neutral, drop_neutral, on

SPECS, MOE = "megatron.core.models.gpt.gpt_layer_specs", "megatron.core.models.gpt.moe_module_specs"
OFF = (False, None)

LEGACY = {"moe_use_legacy_grouped_gemm": Neutral(OFF, until="0.16")}
L2_NORM = {"qk_l2_norm": Neutral(OFF, since="0.12")}
FUSER = {"use_te_op_fuser": Neutral(OFF, since="0.13")}
ACTIVATION = {"use_te_activation_func": Neutral(OFF, since="0.15")}
DENSE = {"use_grouped_gemm_for_dense_mlp": Neutral(OFF, since="0.18")}
LOCAL = {
    **LEGACY,
    **L2_NORM,
    "use_kitchen": Neutral(OFF, since="0.13"),
    "use_kitchen_attention": Neutral(OFF, since="0.16"),
    "kitchen_attention_backend": Neutral(("sdpa", "fa", None), since="0.16"),  # unread without the one above
}
TE = {**LOCAL, **FUSER, **ACTIVATION, **DENSE, "mla_down_proj_fusion": Neutral(OFF, since="0.17")}

# From 0.17 the two layer functions hand all their arguments to the `_submodules` ones.
TARGETS = (
    (f"{SPECS}:get_gpt_layer_with_transformer_engine_spec", TE, "<0.17"),
    (f"{SPECS}:get_gpt_layer_with_transformer_engine_submodules", TE, ">=0.17"),
    (f"{SPECS}:get_gpt_layer_local_spec", LOCAL, "<0.17"),
    (f"{SPECS}:get_gpt_layer_local_submodules", LOCAL, ">=0.17"),
    (f"{SPECS}:get_gpt_decoder_block_spec", L2_NORM, "<0.12"),
    (f"{SPECS}:get_mlp_module_spec", {**LEGACY, **FUSER}, ""),
    (f"{SPECS}:get_mlp_module_spec_for_backend", {**LEGACY, **ACTIVATION, **DENSE}, ">=0.13"),
    (f"{MOE}:get_moe_module_spec", LEGACY, ">=0.17"),
    (f"{MOE}:get_moe_module_spec_for_backend", {**LEGACY, **ACTIVATION}, ">=0.13"),
)

PATCH = Patch(
    id="layer-spec-keywords",
    symptom="TypeError: get_gpt_layer_local_spec() got an unexpected keyword argument 'use_kitchen'",
    when=on(">=0.11"),
    actions=[drop_neutral(target, keywords, range_) for target, keywords, range_ in TARGETS],
    refuses=[f"{target}({keyword})" for target, keywords, _ in TARGETS for keyword in keywords],
)
