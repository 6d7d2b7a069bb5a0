"""Merge, export and save LoRA adapters on the releases of megatron-bridge that cannot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mcompat._together import from_every_rank, rank
from mcompat.engine import refuse
from mcompat.errors import UsageError
from mcompat.hf_folder import write_json
from mcompat.patches.bridges.impl.staging import staged
from mcompat.value_head.head import chunks_of


def _whole(part: torch.Tensor, dimension: int, adapter: Any) -> torch.Tensor:
    from megatron.core import parallel_state as state

    group = state.get_expert_tensor_parallel_group() if adapter.is_expert else state.get_tensor_model_parallel_group()
    parts = [torch.empty_like(part) for _ in range(group.size())]
    torch.distributed.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts, dimension)


def factors(adapter: Any, base: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """B and A, whose product has the shape of this rank's part of the base weight."""
    out, into = (layer.weight.detach().to(base.device) for layer in (adapter.linear_out, adapter.linear_in))
    return (
        out if len(out) == len(base) else _whole(out, 0, adapter),
        into if len(into) == adapter.dim else _whole(into, 0, adapter),
    )


def base_weights(layer: Any) -> list[torch.Tensor]:
    """Grouped experts share one adapter."""
    return (
        [layer.weight] if hasattr(layer, "weight") else [getattr(layer, f"weight{n}") for n in range(layer.num_gemms)]
    )


def merged(adapter: Any, base: torch.Tensor) -> torch.Tensor:
    out, into = factors(adapter, base)
    return base.detach() + adapter.alpha / adapter.dim * (out @ into)


@contextmanager
def unwrapped(model: Any) -> Iterator[dict[int, Any]]:
    """Inside, the model has its base layers again. Yields each one's adapter, by the layer's id."""
    adapters = {}
    with ExitStack() as undo:
        for parent in [module for chunk in chunks_of(model) for module in chunk.modules()]:
            for name, child in parent._modules.items():
                if hasattr(child, "to_wrap"):
                    if type(child).__name__ != "LoRALinear":
                        refuse(f"Exporting {type(child).__name__}", since="0.3", package="megatron-bridge")
                    adapters[id(child.to_wrap)], parent._modules[name] = child.adapter, child.to_wrap
                    undo.callback(parent._modules.__setitem__, name, child)
        yield adapters


def tasks_of(bridge: Any, hf_pretrained: Any, model: Any) -> list[tuple[Any, Any]]:
    """Each conversion task of the base model, with its adapter if this rank holds one."""
    with unwrapped(model) as adapters:
        tasks = bridge.build_conversion_tasks(hf_pretrained, chunks_of(model))
    is_matrix = [task.param_weight is not None and task.param_weight.dim() == 2 for task in tasks]
    return [
        (task, adapters.get(id(task.megatron_module)) if ok else None)
        for task, ok in zip(tasks, is_matrix, strict=True)
    ]


class _MergingMapping:
    """Merges one weight at a time, as the export comes to it."""

    def __init__(self, mapping: Any, adapter: Any) -> None:
        self._mapping, self._adapter = mapping, adapter

    def megatron_to_hf(self, weight: Any, module: Any) -> Any:
        return self._mapping.megatron_to_hf(merged(self._adapter, weight), module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mapping, name)


def merging_tasks(bridge: Any, hf_pretrained: Any, model: Any) -> list[Any]:
    from dataclasses import replace

    pairs = tasks_of(bridge, hf_pretrained, model)
    return [replace(task, mapping=_MergingMapping(task.mapping, own)) if own else task for task, own in pairs]


def export_adapter_weights(self: Any, model: Any, cpu: bool = True, show_progress: bool = True) -> Iterator[Any]:
    """Each adapter's A and B, under peft's names. Call on every rank."""
    from megatron.bridge.models.conversion.model_bridge import HFWeightTuple

    pairs = tasks_of(self._model_bridge, self.hf_pretrained, model)
    own = {}
    for number, (task, adapter) in enumerate(pairs):
        if adapter is not None:
            if adapter.is_expert and adapter.config.expert_model_parallel_size > 1:
                refuse("Exporting experts' adapters under expert parallelism", since="0.3", package="megatron-bridge")
            into = factors(adapter, task.param_weight)[1]
            own[number] = (_whole(into, 1, adapter) if adapter.input_is_parallel else into).cpu()
    first_factors = {number: into for part in from_every_rank(own) for number, into in part.items()}
    for number, into in sorted(first_factors.items()):
        (task, adapter), carrier = pairs[number], None
        if adapter is not None:
            # B's rows are the base weight's, so in a tensor of that shape the weight's own mapping sorts them.
            carrier = torch.zeros_like(task.param_weight)
            if carrier.shape[1] < len(into):
                refuse("Exporting an adapter of higher rank than its layer", since="0.3", package="megatron-bridge")
            carrier[:, : len(into)] = factors(adapter, carrier)[0]
        for name, sorted_rows in task.mapping.megatron_to_hf(carrier, task.megatron_module).items():
            device = "cpu" if cpu else sorted_rows.device
            for letter, factor in (("A", into), ("B", sorted_rows[:, : len(into)])):
                yield HFWeightTuple(f"{name.removesuffix('weight')}lora_{letter}.weight", factor.to(device))


def save_hf_adapter(
    self: Any, model: Any, path: Any, peft_config: Any, base_model_name_or_path: Any = None, show_progress: bool = True
) -> None:
    """Write a folder that peft loads. Call on every rank."""
    from safetensors.torch import save_file

    if type(peft_config).__name__ == "DoRA":
        refuse("Saving a DoRA adapter", since="0.4", package="megatron-bridge")
    stream = self.export_adapter_weights(model, cpu=True, show_progress=show_progress)
    weights = {name: weight.detach().to(torch.float32, copy=True).contiguous() for name, weight in stream}
    if not weights:
        raise UsageError("the model has no adapters to save; apply LoRA to it first")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": peft_config.dim, "lora_alpha": peft_config.alpha}
    config["lora_dropout"] = peft_config.dropout
    config["base_model_name_or_path"] = str(base_model_name_or_path or self.hf_pretrained.model_name_or_path)
    config["target_modules"] = sorted({name.partition(".lora_")[0] for name in weights})
    with staged(path) as folder:
        if rank() == 0:
            write_json(folder / "adapter_config.json", config)
            state = {f"base_model.model.{name}": weight for name, weight in weights.items()}
            save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
