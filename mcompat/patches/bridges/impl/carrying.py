"""Put a config's translation into a bridge's settings, and hold the model that is built from them to it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mcompat import weights as declarations
from mcompat.engine import corrected, warn_once
from mcompat.hf_folder import is_past
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges.impl.hf_config import rope_type, text_config
from mcompat.patches.bridges.impl.repairs import set_epsilons
from mcompat.patches.bridges.impl.translation import is_known, translate
from mcompat.versions import matches

NOTES = "_mcompat_notes"  # on a Megatron config. Plain values, so that it can be unpickled without mcompat
_LLAMA3_ARGUMENTS = ("rope_scaling", "rope_scaling_factor")
# What `GPTModel` takes as arguments. megatron-bridge keeps them in its provider, and mbridge nowhere.
_MODEL_ARGUMENTS = ("position_embedding_type", "rotary_percent", "seq_len_interpolation_factor", *_LLAMA3_ARGUMENTS)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def carry(hf_config: Any, owners: list[Any], bridge: str, users: Collection[str] = (), only: str = "") -> None:
    """Each setting goes to the first owner that has it, or else to the last: Megatron's config.

    Those named in `users` stay as they are. With `only`, so do the settings of every other field.
    """
    built = {name: value for owner in reversed(owners) for name, value in vars(owner).items()}
    config = text_config(hf_config)
    translation = translate(config, built)
    notes: dict[str, Any] = {"obstacles": translation.obstacles, "limits": translation.limits, "bridge": bridge}
    notes.update(latent=translation.has_latent_norms, arguments={}, window=built.get(NOTES, {}).get("window"))
    for field, settings in translation.settings.items():
        if settings.keys() & {*users} - {"bias_activation_fusion"}:
            continue
        if "mscale_all_dim" in settings:
            notes["latent_yarn"] = True
        changes = {name: value for name, value in settings.items() if _plain(built.get(name)) != _plain(value)}
        if bridge == "mbridge":
            if field == "rope_scaling" and config.model_type == "llama" and "yarn_mscale" not in settings:
                continue  # its own bridge and `mbridge-llama-rope-scaling` see to these
            notes["arguments"] |= {name: changes.pop(name) for name in _MODEL_ARGUMENTS if name in changes}
        elif config.model_type != "llama" and matches("<0.3", "megatron-bridge"):  # only Llama's provider has these
            notes["arguments"] |= {name: changes.pop(name) for name in _LLAMA3_ARGUMENTS if name in changes}
        if only not in ("", field):
            continue
        if changes.get("window_size") and not built.get("window_size"):
            notes["window"] = changes["window_size"]
        elif changes or (field == "rope_scaling" and notes["arguments"]):
            corrected(f"{bridge}-ignored-config", f"the model would not follow the config's {field}")
        for name, value in changes.items():
            setattr(next((owner for owner in owners if name in vars(owner)), owners[-1]), name, value)
    vars(owners[-1])[NOTES] = notes


def _trips_the_bridge(config: Any, kind: str) -> bool:
    """Mistral's YaRN goes to an argument that its provider lacks, and 0.8 has refusals that nothing lifts."""
    if config.model_type == "llama" and matches(">=0.8", "megatron-bridge"):
        obstacles = translate(config, {}).obstacles
        return kind not in ("default", "linear", "yarn") and (kind != "llama3" or "rope_scaling" in obstacles)
    return (config.model_type, kind) == ("mistral", "yarn")


@contextmanager
def readable(hf_config: Any) -> Iterator[None]:
    """Hide the values at which megatron-bridge would raise before they can be carried over."""
    config = text_config(hf_config)
    with ExitStack() as shadows:
        if (kinds := getattr(config, "mlp_layer_types", None)) and not hasattr(config, "first_k_dense_replace"):
            dense = kinds.count("dense")  # transformers 5 has the list in the place of the count
            if "dense" not in kinds[dense:]:
                shadows.enter_context(attribute(config, "first_k_dense_replace", dense))
        if is_known(config):
            if getattr(config, "hidden_act", "silu") not in ("silu", "gelu", "relu", "relu2", "gelu_pytorch_tanh"):
                shadows.enter_context(attribute(config, "hidden_act", "silu"))
            for name in ("rope_scaling", "rope_parameters"):
                if _trips_the_bridge(config, rope_type(scaling := vars(config).get(name) or {})):
                    shadows.enter_context(attribute(config, name, {**scaling, "rope_type": "default"}))
        yield


def drop_absent_prediction_layers(hf_config: Any, config: Any, stored: Callable[[], Iterable[str]]) -> None:
    """transformers saves none of these layers, and leaves their number in the config."""
    count = getattr(text_config(hf_config), "num_hidden_layers", None)
    if not getattr(config, "mtp_num_layers", None) or not count or declarations.any_declared():
        return
    if not any(is_past(name, count) for name in stored()):
        warn_once("The config has multi-token prediction layers and the checkpoint has none, so the model gets none.")
        config.mtp_num_layers = None


def _attention_specs(spec: Any) -> Iterator[Any]:
    for layer in getattr(spec, "layer_specs", None) or [spec]:
        attention = getattr(getattr(layer, "submodules", None), "self_attention", None)
        if hasattr(getattr(attention, "submodules", None), "core_attention"):
            yield attention.submodules  # type: ignore[union-attr]


def prepare(config: Any, spec: Any, notes: dict[str, Any]) -> None:
    """Before the model is built."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    from mcompat.patches.bridges.impl.window_attention import WindowAttention

    declarations.reject_mismatches(notes["obstacles"])
    if not notes["window"] or config.window_size != notes["window"]:
        return
    for attention in _attention_specs(spec):
        if attention.core_attention is DotProductAttention:
            attention.core_attention = WindowAttention
        elif _passes_keys_round(config, attention.core_attention):
            notes["limits"]["sliding_window"], config.window_size = notes["window"][0] + 1, None


def _passes_keys_round(config: Any, attention: Any) -> bool:
    """TransformerEngine's default way of context parallelism has no window."""
    is_real = any(base.__module__.startswith("transformer_engine.") for base in getattr(attention, "__mro__", ()))
    is_ring = "p2p" in str(config.cp_comm_type or "p2p")
    return is_real and is_ring and config.context_parallel_size > 1


def watch(model: Any, notes: Mapping[str, Any]) -> None:
    """After it is built. One layer of each stage looks at the lengths, so that all stages agree."""
    set_epsilons(model, notes["latent"], f"{notes['bridge']}-ignored-config")
    window = notes["window"][0] + 1 if notes["window"] and model.config.window_size == notes["window"] else None
    if notes["limits"] or window:
        cores = (module.core_attention for module in model.modules() if hasattr(module, "core_attention"))
        if (core := next(cores, None)) is not None:
            hook = partial(_check_length, dict(notes["limits"]), window, notes["bridge"])
            core.register_forward_pre_hook(hook, with_kwargs=True)


def _check_length(limits: dict[str, int], window: int | None, bridge: str, core: Any, args: Any, kwargs: Any) -> None:
    import torch

    if (packing := kwargs.get("packed_seq_params")) is None:
        length = len(args[1]) * core.config.context_parallel_size
    elif (length := packing.max_seqlen_kv or 0) > min(limits.values(), default=length):
        length = int(packing.cu_seqlens_kv.diff().max())  # callers may give a bound in the place of the maximum
    if window and isinstance(length, int) and length > window and not torch.compiler.is_compiling():
        corrected(f"{bridge}-ignored-config", "the model would not follow the config's sliding_window")
    reasons = {
        field: f"Megatron has no equivalent here; it matters past {limit} tokens, and this sequence has {length}"
        for field, limit in limits.items()
        if length > limit
    }
    if reasons:
        declarations.reject_mismatches(reasons)
