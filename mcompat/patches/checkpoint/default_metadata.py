"""From 0.16, many layers' `sharded_state_dict` need a process group in `metadata`, although that defaults to None.

Whole models put it there, so only a call on a part of one fails. The patch fills in the data-parallel group that
Megatron's models do. It can go when every layer does so itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mcompat.engine import Function, Journal, Patch, custom, mentions, signature_of
from mcompat.engine.actions import install_wrapper

_KEY = "dp_cp_group"
_MODULES = (
    *("tensor_parallel.layers", "extensions.transformer_engine", "models.gpt.gpt_model", "ssm.mamba_mixer"),
    *("transformer.dot_product_attention", "transformer.moe.shared_experts"),
)


def supply_group(original: Function) -> Function:
    position = list(signature_of(original).parameters).index("metadata")

    def sharded_state_dict(*args: Any, **kwargs: Any) -> Any:
        from megatron.core import parallel_state

        metadata = (args[position] if len(args) > position else kwargs.get("metadata")) or {}
        if _KEY in metadata or not parallel_state.model_parallel_is_initialized():
            return original(*args, **kwargs)
        metadata = {**metadata, _KEY: parallel_state.get_data_parallel_group(with_context_parallel=True)}
        return original(*args[:position], **{**kwargs, "metadata": metadata})

    return sharded_state_dict


def _methods(module: ModuleType) -> Iterator[tuple[type, str]]:
    classes = {value for value in vars(module).values() if isinstance(value, type)}
    for cls in (cls for cls in classes if cls.__module__ == module.__name__):
        for name in vars(cls).keys() & {"sharded_state_dict", "_sharded_state_dict_grouped"}:
            if mentions(_KEY)(vars(cls)[name]) and not mentions("ensure_metadata_has_dp_cp_group")(vars(cls)[name]):
                yield cls, name


def _install(module: ModuleType, journal: Journal) -> None:
    for cls, name in list(_methods(module)):
        install_wrapper(journal, cls, name, supply_group)


PATCH = Patch(
    id="checkpoint-default-metadata",
    symptom="TypeError: 'NoneType' object is not subscriptable, in a layer's sharded_state_dict()",
    when={"megatron-core": ">=0.16"},
    actions=[
        custom(f"megatron.core.{name}", _install, needed=lambda module: any(_methods(module))) for name in _MODULES
    ],
)
