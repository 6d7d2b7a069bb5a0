"""What a Hugging Face config asks of Megatron. The rules are transformers', for the families that are listed here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mcompat.patches.bridges.impl.hf_config import rope_type
from mcompat.versions import matches


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LATENT = _names("deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2")
_MULTIMODAL = _names(
    "qwen2_5_vl qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text glm4v_text glm4v_moe_text Glm4vMoe_text"
    " qwen2_5_omni_text qwen3_omni_moe_text"
)
_PLAIN = _names(
    "ernie4_5_moe exaone4 exaone_moe gemma gemma2 glm4_moe gpt_oss hy_v3 llama mimo minimax_m2 ministral3 mistral"
    " mixtral nemotron olmoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text"
)
_WINDOW_EVERYWHERE = _names("ministral3 mistral mixtral qwen3_moe")
_WINDOW_BY_LAYER = _names(
    "exaone4 exaone_moe gemma2 gpt_oss mimo qwen2 qwen2_moe qwen3 qwen2_5_vl qwen2_5_vl_text qwen2_5_omni_text"
)
_SIGMOID_ROUTERS = _names("deepseek_v3 exaone_moe glm4_moe glm4_moe_lite glm4v_moe_text Glm4vMoe_text kimi_k2")
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass
class Translation:
    """Each by the name of the config's field."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # Megatron's settings that express it
    obstacles: dict[str, str] = field(default_factory=dict)  # why none do
    limits: dict[str, int] = field(default_factory=dict)  # the length up to which it does not matter
    has_latent_norms: bool = False


def is_known(config: Any) -> bool:
    return getattr(config, "model_type", None) in _PLAIN | _MULTIMODAL | _LATENT


def translate(config: Any, built: Mapping[str, Any]) -> Translation:
    """`config` is the language model's, and `built` holds the settings that the bridge has made of it."""
    family = getattr(config, "model_type", None)
    result = Translation(has_latent_norms=family in _LATENT)
    if is_known(config):
        for rule in (_rope, _window, _activation, _router, _layers):
            rule(config, built, result)
    elif family == "gemma3_text":
        _activation(config, built, result)
        _gemma3(config, built, result)
    elif matches("<0.8", "megatron-bridge"):
        _mended_later(config, built, result)
    return result


def _mended_later(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    """Faults of the families that have no other rules here."""
    family, is_old = getattr(config, "model_type", None), matches("<0.6", "megatron-bridge")
    if family == "gemma4_text" and is_old:
        result.obstacles["model_type"] = "Gemma 4 has the wrong rope in its global layers before megatron-bridge 0.6"
    elif family == "gemma4_text" and getattr(config, "enable_moe_block", False):
        period = sum(built["interleaved_attn_pattern"])
        if any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(config.layer_types, 1)):
            result.obstacles["layer_types"] = "before megatron-bridge 0.8, global layers come singly and regularly"
    ignored = {
        "falcon_h1": ("attention_in_multiplier", "ssm_in_multiplier"),
        "mimo_v2_flash": ("attention_value_scale",),
    }
    for name in ignored.get(family or "", ()) if is_old else ():
        if getattr(config, name, None) not in (None, 1):
            result.obstacles[name] = "it has no effect before megatron-bridge 0.6"


def _rope(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    scaling = getattr(config, "rope_scaling", None) or getattr(config, "rope_parameters", None) or {}
    kind, family = rope_type(scaling), config.model_type
    settings: dict[str, Any] = {}
    if kind == "dynamic":
        result.limits["rope_scaling"] = config.max_position_embeddings
        kind = "default"
    if kind in ("default", "mrope"):
        if family in _LATENT:
            settings = {"rotary_scaling_factor": 1.0}
    elif kind == "yarn" and family not in _MULTIMODAL and built.get("position_embedding_type") != "mrope":
        settings = _yarn(config, scaling, built, result)
    elif family not in _PLAIN or built.get("position_embedding_type") == "mrope" or kind not in ("linear", "llama3"):
        result.obstacles["rope_scaling"] = f"Megatron has no {kind!r} scaling for this model"
    elif kind == "linear":
        settings = {"position_embedding_type": "rope", "seq_len_interpolation_factor": scaling["factor"]}
    elif other := [f"{key}={value}" for key, value in _LLAMA3.items() if scaling.get(key, value) != value]:
        result.obstacles["rope_scaling"] = f"Megatron's Llama 3 scaling has {' and '.join(other)}"
    else:
        settings = {"position_embedding_type": "rope", "rope_scaling": True, "rope_scaling_factor": scaling["factor"]}
    if kind != "llama3" and built.get("rope_scaling") is True:  # EXAONE's bridge takes any factor for Llama 3's
        settings["rope_scaling"] = False
    if family in ("gpt_oss", "ministral3") and kind != "yarn":  # their bridges have YaRN whatever the config says
        settings.update(position_embedding_type="rope", yarn_rotary_scaling_factor=1.0)
    if scaling.get("mrope_section") and built.get("mrope_section"):
        settings["mrope_section"] = list(scaling["mrope_section"])
    if family in _LATENT and not getattr(config, "rope_interleave", True):
        result.obstacles["rope_interleave"] = "Megatron's latent attention always interleaves"
    result.settings["rope_scaling"] = settings


def _yarn(config: Any, scaling: Mapping[str, Any], built: Mapping[str, Any], result: Translation) -> dict[str, Any]:
    length = scaling.get("original_max_position_embeddings") or config.max_position_embeddings
    factor = scaling.get("factor") or config.max_position_embeddings / length
    # Megatron scales cos and sin by (1 + slope * mscale) / (1 + slope * mscale_all_dim).
    slope, all_dim = 0.1 * math.log(max(factor, 1)), scaling.get("mscale_all_dim") or 0.0
    is_latent, truncates = config.model_type in _LATENT, bool(scaling.get("truncate", True))
    if (size := scaling.get("attention_factor")) is None and all_dim and scaling.get("mscale"):
        mscale = scaling["mscale"]
    else:
        size = 1 + slope if size is None else size
        mscale = (size * (1 + slope * all_dim) - 1) / slope if slope else 1.0
    why = None
    if not slope and size not in (None, 1):
        why = "Megatron's YaRN has no attention_factor unless the factor is above 1"
    elif is_latent and not truncates:
        why = "the YaRN of Megatron's latent attention always truncates"
    elif not is_latent and matches("<0.15"):
        why = "YaRN needs megatron-core 0.15 or later"
    elif not is_latent and _rotary_share(config) < 1:
        why = "Megatron's YaRN rotates the whole head, and this model only a part"
    if why:
        result.obstacles["rope_scaling"] = why
        return {}
    settings = {"rotary_scaling_factor": factor, "original_max_position_embeddings": length}
    settings.update(beta_fast=scaling.get("beta_fast") or 32.0, beta_slow=scaling.get("beta_slow") or 1.0)
    settings.update(mscale=round(mscale, 12), mscale_all_dim=all_dim)
    if is_latent:
        return {**settings, "rope_type": "yarn", **({"max_position_embeddings": length} if matches("<0.14") else {})}
    settings["correction_range_round_to_int"] = truncates
    return {"position_embedding_type": "yarn", **{f"yarn_{name}": value for name, value in settings.items()}}


def _rotary_share(config: Any) -> float:
    parameters = getattr(config, "rope_parameters", None) or {}
    return float(parameters.get("partial_rotary_factor") or getattr(config, "partial_rotary_factor", None) or 1)


def _window(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    if config.model_type not in _WINDOW_EVERYWHERE | _WINDOW_BY_LAYER:
        return
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    kinds = getattr(config, "layer_types", None) if config.model_type in _WINDOW_BY_LAYER else None
    layers = [int(kind == "sliding_attention") for kind in kinds or ["sliding_attention"]]
    if config.model_type == "exaone4" and window:  # its other layers have no rope
        result.settings["layer_types"] = {"no_rope_freq": [1 - slides for slides in layers]}
    if config.model_type == "gemma2":  # its bridge has an attention of its own
        if window and kinds and layers != [1 - number % 2 for number in range(len(layers))]:
            result.limits["layer_types"] = window
    elif not window or not any(layers):
        result.settings["sliding_window"] = {"window_size": None}
    elif all(layers) or matches(">=0.15"):
        # transformers counts the query's own token, and Megatron the tokens before it.
        result.settings["sliding_window"] = {"window_size": (window - 1, 0)}
        if not all(layers) or built.get("window_attn_skip_freq") is not None:
            extra = [layers[-1]] * (built.get("mtp_num_layers") or 0)
            result.settings["sliding_window"]["window_attn_skip_freq"] = layers + extra
    else:
        result.limits["sliding_window"] = window


def _gemma3(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    if kinds := getattr(config, "layer_types", None):
        period = (*kinds, "full_attention").index("full_attention") + 1
        if any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(kinds, 1)):
            result.obstacles["layer_types"] = "the bridge has a layer without a window only at regular intervals"
        elif period <= len(kinds) or len(kinds) >= 6:
            patterns = {"interleaved_attn_pattern": (period - 1, 1), "sliding_window_pattern": period}
            result.settings["layer_types"] = {name: value for name, value in patterns.items() if name in built}
    scaling = getattr(config, "rope_scaling", None) or {}
    if (kind := rope_type(scaling.get("full_attention", scaling))) not in ("default", "linear"):
        result.obstacles["rope_scaling"] = f"the bridge would take Gemma 3's {kind!r} scaling for linear"
    for name in ("final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, name, None):
            result.obstacles[name] = "the bridge's Gemma 3 does not have it"


def _activation(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    from transformers.activations import ACT2FN

    key = "hidden_activation" if config.model_type in ("gemma2", "gemma3_text") else "hidden_act"
    name, used = getattr(config, key, None), built.get("activation_func")
    if not isinstance(name, str) or name not in ACT2FN or used is None or config.model_type == "gpt_oss":
        return
    wanted, points = ACT2FN[name], torch.linspace(-4, 4, 17, device="cpu", dtype=torch.float32)
    if list(wanted.parameters()):
        result.obstacles[key] = f"{name!r} has parameters, and Megatron's activations have none"
        return

    def is_wanted(function: Any) -> bool:
        # Uncompiled, as this is no reason to start a compiler.
        return bool(torch.allclose(getattr(function, "__wrapped__", function)(points), wanted(points), atol=1e-5))

    from megatron.core.transformer.utils import openai_gelu

    # The fused GELU is the approximation by tanh.
    if not is_wanted(openai_gelu if used is torch.nn.functional.gelu and built.get("bias_activation_fusion") else used):
        functions = torch.nn.functional
        known = (functions.silu, functions.gelu, functions.relu, openai_gelu)
        function = next(filter(is_wanted, known), wanted.forward)
        result.settings[key] = {"activation_func": function, "bias_activation_fusion": False}


def _router(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    family = config.model_type
    if family == "ernie4_5_moe":
        result.obstacles["model_type"] = "ERNIE adds its experts' bias to a softmax, and Megatron only to a sigmoid"
    if family in ("olmoe", "qwen3_next"):
        result.settings["norm_topk_prob"] = {"moe_router_pre_softmax": not config.norm_topk_prob}
    if family not in _SIGMOID_ROUTERS | {"deepseek_v2"} or not built.get("num_moe_experts"):
        return
    chosen, groups, kept = config.num_experts_per_tok, config.n_group or 1, config.topk_group or 1
    # A group is ranked by the sum of its best scores: two in transformers, or for DeepSeek-V2 one.
    best = 1 if family == "deepseek_v2" else 2
    if kept >= groups or (best == 1 and config.topk_method == "greedy"):
        if built.get("moe_router_group_topk") != built.get("moe_router_num_groups"):
            result.settings["n_group"] = {"moe_router_num_groups": None, "moe_router_group_topk": None}
    elif chosen // kept == best:
        result.settings["n_group"] = {"moe_router_num_groups": groups, "moe_router_group_topk": kept}
    else:
        why = f"Megatron ranks a group of experts by its {chosen // kept} best scores, and this model by {best}"
        result.obstacles["n_group"] = why
    if family in _SIGMOID_ROUTERS:
        result.settings["scoring_func"] = {"moe_router_score_function": "sigmoid"}
        if bool(config.norm_topk_prob) != (chosen > 1):
            why = "Megatron normalizes sigmoid scores if, and only if, more than one expert is chosen"
            result.obstacles["norm_topk_prob"] = why
    if shared := getattr(config, "n_shared_experts", None):
        size = shared * config.moe_intermediate_size
        result.settings["n_shared_experts"] = {"moe_shared_expert_intermediate_size": size}


def _layers(config: Any, built: Mapping[str, Any], result: Translation) -> None:
    family = config.model_type
    if family in ("glm4_moe", "qwen2_moe"):
        key = "attention_bias" if family == "glm4_moe" else "qkv_bias"
        result.settings[key] = {"add_qkv_bias": bool(getattr(config, key, True))}
    if family in ("glm4_moe", "nemotron", "qwen3_next"):
        result.settings["partial_rotary_factor"] = {"rotary_percent": _rotary_share(config)}
    if isinstance(every := built.get("linear_attention_freq"), int) and getattr(config, "layer_types", None):
        linear = [int(kind == "linear_attention") for kind in config.layer_types]
        if linear != [int(number % every != 0) for number in range(1, len(linear) + 1)]:
            result.settings["layer_types"] = {"linear_attention_freq": linear}
    if family in _LATENT:
        result.settings["q_lora_rank"] = {"q_lora_rank": config.q_lora_rank}
    if family == "ministral3":  # its bridge has the values of the released models
        heads = {"num_attention_heads": config.num_attention_heads, "num_query_groups": config.num_key_value_heads}
        result.settings["num_attention_heads"] = {**heads, "kv_channels": config.head_dim}
        result.settings["rms_norm_eps"] = {"layernorm_epsilon": config.rms_norm_eps}
    if family == "olmoe" and config.clip_qkv is not None:
        result.obstacles["clip_qkv"] = "Megatron does not clip queries, keys and values"
    if family in ("qwen2_moe", "qwen3_moe") and (config.mlp_only_layers or config.decoder_sparse_step != 1):
        numbers = range(config.num_hidden_layers)
        dense = {*(config.mlp_only_layers or ()), *(n for n in numbers if (n + 1) % config.decoder_sparse_step)}
        result.settings["mlp_only_layers"] = {"moe_layer_freq": [int(number not in dense) for number in numbers]}
    # The language model inside another has no architecture, and its flag may not be the one that counts.
    if config.architectures and family not in _MULTIMODAL and "share_embeddings_and_output_weights" in built:
        tied = bool(getattr(config, "tie_word_embeddings", False))
        result.settings["tie_word_embeddings"] = {"share_embeddings_and_output_weights": tied}
