"""megatron-bridge builds TransformerEngine's layers by default, and Qwen3-VL whatever the provider says.

Where TransformerEngine is absent it builds Megatron's own layers, with the fused kernels that are not installed turned
off. Their norms and experts get the mappings of their TransformerEngine counterparts, and before 0.5 the experts get
their global numbers under expert parallelism. Attention stays causal when it is given a padding mask, as
TransformerEngine's does. Before megatron-core 0.18, weights built without initialisation are marked as tensor-parallel
shards, or the gradient norm would miss them.

With `MCOMPAT_BACKEND=torch` it builds TransformerEngine's spec on the [torch backend](backend.md) instead. So it does
on the CPU device for the models that need that spec, such as Gemma and gpt-oss. FP8 and its kin are refused.

It can go when megatron-bridge falls back on the local layer spec.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from mcompat.engine import Function, Patch, all_of, has_parameter, mentions, not_, wrap
from mcompat.patches.backend._targets import is_served
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE, MODELS, megatron_bridge, without_te

_CONVERSION = f"{MODELS}.conversion"
_LOOKUP = f"{_CONVERSION}.mapping_registry:MegatronMappingRegistry.megatron_to_hf_lookup"
_BEFORE_LOCAL_EXPERTS = megatron_bridge("<0.5")


def build_for_provider(original: Function) -> Function:
    def transformer_engine_layer_spec(config: Any) -> Any:
        from mcompat.patches.bridges.impl.local_layers import layer_spec, takes_backend

        if takes_backend(vars(config)):
            return original(config)
        config.moe_grouped_gemm = False
        return layer_spec(config.normalization, config.num_moe_experts, config.qk_layernorm)

    return transformer_engine_layer_spec


def build_blocks(original: Function) -> Function:
    """Some families ask Megatron for a block spec themselves."""

    def provide(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches._shadow import attribute
        from mcompat.patches.bridges.impl.local_layers import block_spec

        spec = self.transformer_layer_spec
        if not isinstance(spec, partial) or getattr(spec.func, "__name__", "") != "get_gpt_decoder_block_spec":
            return original(self, *args, **kwargs)
        with attribute(self, "transformer_layer_spec", partial(block_spec, **spec.keywords)):
            return original(self, *args, **kwargs)

    return provide


def name_the_cause(original: Function) -> Function:
    def _create_model(model_provider: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.stand_ins import needs

        try:
            return original(model_provider, *args, **kwargs)
        except (AttributeError, NameError, StopIteration, TypeError) as error:
            # Without TransformerEngine, Megatron's wrappers for it are undefined, or are mocks that run dry.
            if isinstance(error, StopIteration) or re.search(r"Mock|name 'TE[A-Z]", str(error)):
                needs(f"The model that {type(model_provider).__name__} builds", layers=not is_served())
            raise

    return _create_model


def build_for_builder(original: Function) -> Function:
    def build_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.training.models.gpt import default_layer_spec

        from mcompat.patches._shadow import attribute
        from mcompat.patches.bridges.impl.local_layers import keep_causal, takes_backend

        config = self._model_config
        chosen = (
            config.transformer_layer_spec is not None or config.transformer.transformer_impl != "transformer_engine"
        )
        if chosen or takes_backend(vars(config.transformer)):
            return original(self, *args, **kwargs)

        def local_spec(config: Any, vp_stage: int | None = None) -> Any:
            return keep_causal(default_layer_spec(config, vp_stage))

        with (
            attribute(config.transformer, "transformer_impl", "local"),
            attribute(config, "transformer_layer_spec", local_spec),
        ):
            return original(self, *args, **kwargs)

    return build_model


def turn_off_fusions(original: Function) -> Function:
    def finalize(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.local_layers import unfused

        for name, value in unfused(vars(self)).items():
            setattr(self, name, value)
        return original(self, *args, **kwargs)

    return finalize


def mark_shards(original: Function) -> Function:
    def _create_model(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl import local_layers

        chunks = original(*args, **kwargs)
        for chunk in chunks:
            local_layers.mark_shards(chunk)
        return chunks

    return _create_model


def fall_back_on_te_names(original: Function) -> Function:
    from mcompat.patches.bridges.impl.local_names import fused_name, grouped_name

    def megatron_to_hf_lookup(self: Any, megatron_param_name: str) -> Any:
        mapping = original(self, megatron_param_name)
        if mapping is None and (other := grouped_name(megatron_param_name) or fused_name(megatron_param_name)):
            return original(self, other)
        return mapping

    return megatron_to_hf_lookup


def prefer_grouped_names(original: Function) -> Function:
    """Only under its grouped name can an expert be gathered from other ranks."""
    from mcompat.patches.bridges.impl.local_names import grouped_name

    def megatron_to_hf_lookup(self: Any, megatron_param_name: str) -> Any:
        grouped = grouped_name(megatron_param_name)
        return (grouped and original(self, grouped)) or original(self, megatron_param_name)

    return megatron_to_hf_lookup


def find_ungrouped(original: Function) -> Function:
    """A mapping looks for "weight0" in the expert's own linear layer, where it is "weight"."""

    def get_module_and_param_from_name(models: Any, param_name: str, *args: Any, **kwargs: Any) -> Any:
        leaf = param_name.rpartition(".")[2]
        if ".experts.linear_fc" in param_name and not hasattr(models, leaf) and hasattr(models, "weight"):
            param_name = param_name.rstrip("0123456789")
        return original(models, param_name, *args, **kwargs)

    return get_module_and_param_from_name


def number_experts_globally(original: Function) -> Function:
    from mcompat.patches.bridges.impl.local_names import shift_expert

    def _megatron_local_name_to_global(models: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        name = original(models, config, *args, **kwargs)
        if ".local_experts." not in name:
            return name
        from megatron.core import parallel_state

        each = config.num_moe_experts // parallel_state.get_expert_model_parallel_world_size()
        return shift_expert(name, each * parallel_state.get_expert_model_parallel_rank())

    return _megatron_local_name_to_global


def know_backend_version(original: Function) -> Function:
    """LoRA asks for TransformerEngine's version under sequence parallelism."""

    def version(name: str) -> Any:
        if name != "transformer-engine" or not is_served():
            return original(name)
        from mcompat.patches.backend.impl.package import PACKAGE

        return PACKAGE.__version__

    return version


PATCH = Patch(
    id="megatron-bridge-local-layers",
    symptom="NameError: name 'TESpecProvider' is not defined",
    when=MEGATRON_BRIDGE,
    actions=[
        wrap(
            "megatron.bridge.peft.utils:version",
            know_backend_version,
            needed=without_te,
            confirm=has_parameter("distribution_name"),
        ),
        wrap(
            f"{MODELS}.gpt_provider:transformer_engine_layer_spec",
            build_for_provider,
            needed=without_te,
            confirm=mentions("get_gpt_layer_with_transformer_engine_spec"),
        ),
        wrap(
            f"{MODELS}.gpt_provider:GPTModelProvider.provide",
            build_blocks,
            needed=without_te,
            confirm=mentions("transformer_layer_spec"),
        ),
        wrap(
            f"{MODELS}.model_provider:_create_model",
            name_the_cause,
            needed=without_te,
            confirm=has_parameter("model_provider"),
        ),
        wrap(
            f"{MODELS}.gpt.gpt_builder:GPTModelBuilder.build_model",
            build_for_builder,
            needed=without_te,
            confirm=mentions("_model_config"),
            when=megatron_bridge(">=0.8"),
        ),
        wrap(
            f"{MODELS}.transformer_config:TransformerConfig.finalize",
            turn_off_fusions,
            needed=without_te,
            confirm=mentions("__post_init__"),
        ),
        wrap(
            f"{MODELS}.transformer_config:MLATransformerConfig.finalize",
            turn_off_fusions,
            needed=without_te,
            confirm=mentions("__post_init__"),
        ),
        wrap(
            f"{MODELS}.model_provider:_create_model",
            mark_shards,
            needed=without_te,
            confirm=has_parameter("model_provider"),
            when={"megatron-core": "<0.18"},
        ),
        wrap(
            f"{_CONVERSION}.param_mapping:get_module_and_param_from_name",
            find_ungrouped,
            needed=without_te,
            confirm=has_parameter("param_name"),
        ),
        wrap(_LOOKUP, fall_back_on_te_names, needed=without_te, confirm=mentions("_compiled_patterns")),
        wrap(
            _LOOKUP,
            prefer_grouped_names,
            needed=without_te,
            confirm=mentions("_compiled_patterns"),
            when=_BEFORE_LOCAL_EXPERTS,
        ),
        wrap(
            f"{_CONVERSION}.model_bridge:_megatron_local_name_to_global",
            number_experts_globally,
            needed=all_of(without_te, not_(mentions(".experts.local_experts."))),
            when=_BEFORE_LOCAL_EXPERTS,
        ),
    ],
)
