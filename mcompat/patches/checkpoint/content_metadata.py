"""From 0.13 the optimizers' `sharded_state_dict` takes `metadata`, which `save` can record as `content_metadata`.

The patch adds both keywords, and `load_content_metadata`, to 0.11 and 0.12. `distrib_optim_sharding_type` becomes their
`sharding_type`. `singleton_local_shards`, which they would ignore, is refused when true, and so is
`chained_optim_avoid_prefix` for a chain of several optimizers.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, add, lacks_parameter, refuse, signature_of, wrap

_KEY = "content_metadata"


def _check(metadata: dict[str, Any] | None, *keys: str) -> None:
    for key in keys:
        if (metadata or {}).get(key):
            refuse(f"The checkpoint metadata {key}=True", since="0.14")


def accept_metadata(original: Function) -> Function:
    takes_format = "sharding_type" in signature_of(original).parameters

    def sharded_state_dict(self: Any, *args: Any, metadata: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        _check(metadata, "singleton_local_shards")
        named = (metadata or {}).get("distrib_optim_sharding_type")
        if takes_format and named and len(args) < 3 and not kwargs.get("sharding_type"):
            kwargs["sharding_type"] = named
        return original(self, *args, **kwargs)

    return sharded_state_dict


def check_chain(original: Function) -> Function:
    def sharded_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.chained_optimizers) > 1:
            _check(kwargs.get("metadata"), "chained_optim_avoid_prefix")
        return original(self, *args, **kwargs)

    return sharded_state_dict


def accept_content_metadata(original: Function) -> Function:
    def save(sharded_state_dict: Any, *args: Any, content_metadata: Any = None, **kwargs: Any) -> Any:
        if content_metadata is not None:
            _check(content_metadata, "singleton_local_shards")
            # Newer releases leave out the process group too, since it cannot be pickled.
            sharded_state_dict[_KEY] = {key: value for key, value in content_metadata.items() if key != "dp_cp_group"}
        return original(sharded_state_dict, *args, **kwargs)

    return save


def reader() -> Function:
    def load_content_metadata(checkpoint_dir: Any = None, *, preloaded_state_dict: Any = None) -> Any:
        """The `content_metadata` that a checkpoint was saved with, or None."""
        from megatron.core.dist_checkpointing import load_common_state_dict

        from mcompat.errors import UsageError

        if preloaded_state_dict is None and checkpoint_dir is None:
            raise UsageError("load_content_metadata needs checkpoint_dir or preloaded_state_dict")
        common = load_common_state_dict(checkpoint_dir) if preloaded_state_dict is None else preloaded_state_dict
        return common.get(_KEY)

    return load_content_metadata


_PACKAGE = "megatron.core.dist_checkpointing"
_METHODS = (
    "megatron.core.optimizer.optimizer:FP32Optimizer.sharded_state_dict",
    "megatron.core.optimizer.optimizer:Float16OptimizerWithFloat16Params.sharded_state_dict",
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
)

PATCH = Patch(
    id="checkpoint-content-metadata",
    symptom="TypeError: save() got an unexpected keyword argument 'content_metadata'",
    when={"megatron-core": ">=0.11,<0.13"},
    actions=[
        *(wrap(method, accept_metadata, needed=lacks_parameter("metadata")) for method in _METHODS),
        wrap(
            "megatron.core.optimizer.optimizer:ChainedOptimizer.sharded_state_dict",
            check_chain,
            needed=lacks_parameter("metadata"),
        ),
        wrap(f"{_PACKAGE}.serialization:save", accept_content_metadata, needed=lacks_parameter(_KEY)),
        add(f"{_PACKAGE}.serialization:load_content_metadata", reader),
        add(f"{_PACKAGE}:load_content_metadata", reader),
    ],
    covers=[*(f"{method}(metadata)" for method in _METHODS), f"{_PACKAGE}.serialization:save({_KEY})"],
)
