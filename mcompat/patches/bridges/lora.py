"""megatron-bridge's LoRA fails without TransformerEngine, and older releases cannot merge, export or save it.

- Without TransformerEngine it takes Megatron's mock classes for real ones, and `isinstance` raises.
- `LoRAMerge` raises under tensor parallelism before 0.4, and on 0.4 gathers experts' adapters over the wrong ranks.
- On 0.2 a model with adapters cannot be exported or saved. Its weights now come out merged, as on later releases.
- `export_adapter_weights` is added to 0.2, for plain LoRA, and `save_hf_adapter` to 0.2 and 0.3.
- 0.2's `CanonicalLoRA` does not interleave queries, keys and values as Megatron does, and is refused for them.

It can go when the bridge tells the mocks from classes, and 0.5 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Journal, Patch, add, custom, has_parameter, mentions, refuse, wrap
from mcompat.engine.actions import load
from mcompat.patches.bridges._targets import AUTO_BRIDGE, MEGATRON_BRIDGE, MODEL_BRIDGE, megatron_bridge

_PEFT = "megatron.bridge.peft"
_ADAPTERS = "mcompat.patches.bridges.impl.adapters"


def has_mocks(module: Any) -> bool:
    return bool(module.HAVE_TE) and not isinstance(module.TEColumnParallelLinear, type)


def forget_te(module: Any, journal: Journal) -> None:
    for name in [name for name in vars(module) if name.startswith("HAVE_TE")]:
        journal.set(module, name, False)


def merge_by_shape(original: Function) -> Function:
    def transform(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.bridge.peft.lora_layers import LoRALinear

        from mcompat.patches.bridges.impl.adapters import base_weights, merged

        if not isinstance(module, LoRALinear):
            return original(self, module, *args, **kwargs)
        bases, adapter = base_weights(module.to_wrap), module.adapter
        sizes = (adapter.config.tensor_model_parallel_size, adapter.config.expert_tensor_parallel_size or 1)
        if len(bases) == 1 and sizes == (1, 1):
            return original(self, module, *args, **kwargs)
        for base in bases:
            base.data.copy_(merged(adapter, base))
        return module

    return transform


def export_merged(original: Function) -> Function:
    def stream_weights_megatron_to_hf(
        self: Any, megatron_model: Any, hf_pretrained: Any, *args: Any, conversion_tasks: Any = None, **kwargs: Any
    ) -> Any:
        from mcompat.patches.bridges.impl.adapters import merging_tasks

        if args[2:]:
            return original(self, megatron_model, hf_pretrained, *args, **kwargs)
        tasks = merging_tasks(self, hf_pretrained, megatron_model) if conversion_tasks is None else conversion_tasks
        return original(self, megatron_model, hf_pretrained, *args, conversion_tasks=tasks, **kwargs)

    return stream_weights_megatron_to_hf


def refuse_wrong_rows(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.to_wrap.config.num_query_groups > self.to_wrap.config.tensor_model_parallel_size:
            why = "the adapters' outputs would be added to the wrong heads"
            refuse("CanonicalLoRA on queries, keys and values", since="0.3", why=why, package="megatron-bridge")
        return original(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id="megatron-bridge-lora",
    symptom="TypeError: isinstance() arg 2 must be a type, a tuple of types, or a union",
    when=MEGATRON_BRIDGE,
    actions=[
        custom(f"{_PEFT}.utils", forget_te, needed=has_mocks),
        custom(f"{_PEFT}.module_matcher", forget_te, needed=has_mocks),
        wrap(
            f"{_PEFT}.lora:LoRAMerge.transform",
            merge_by_shape,
            confirm=mentions("to_wrap"),
            when=megatron_bridge("<0.5"),
        ),
        wrap(
            f"{MODEL_BRIDGE}.stream_weights_megatron_to_hf",
            export_merged,
            confirm=has_parameter("conversion_tasks"),
            when=megatron_bridge("<0.3"),
        ),
        wrap(
            f"{_PEFT}.canonical_lora:LoRALinearSplitQKV.forward",
            refuse_wrong_rows,
            confirm=mentions("base_linear_forward"),
            when=megatron_bridge("<0.3"),
        ),
        add(
            f"{AUTO_BRIDGE}.export_adapter_weights",
            lambda: load(f"{_ADAPTERS}:export_adapter_weights"),
            when=megatron_bridge("<0.3"),
        ),
        add(
            f"{AUTO_BRIDGE}.save_hf_adapter", lambda: load(f"{_ADAPTERS}:save_hf_adapter"), when=megatron_bridge("<0.4")
        ),
    ],
)
