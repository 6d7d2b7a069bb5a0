"""From 0.18 `initialize_megatron` and `pretrain` no longer parse the command line, and `pretrain` takes a config.

Both take `extra_args_provider` and `args_defaults` again, and parse the command line if the program has not. `pretrain`
takes its arguments in the order of any release from 0.11: with no config, with 0.18's `model_provider` in third place,
or with a config that the script has not made the run config, as 0.19's scripts do.

It can go when scripts and evaluation tools have moved to the newest form.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, lacks_parameter, signature_of, wrap
from mcompat.patches._declare import on
from mcompat.versions import matches

_INITIALIZE = "megatron.training.initialize:initialize_megatron"
_PRETRAIN = "megatron.training.training:pretrain"
_PARSING = ("extra_args_provider", "args_defaults", "ignore_unknown_args")
_PROVIDERS = ("train_valid_test_dataset_provider", "model_provider", "model_type", "forward_step_func")
_HOOKS = ("get_embedding_ranks", "get_position_embedding_ranks")
_OLD_INITIALIZE = (*_PARSING, "allow_no_cuda", "skip_mpu_initialization", *_HOOKS)
_OLD_PRETRAIN = (*_PROVIDERS, "process_non_loss_data_func", *_PARSING[:2], *_HOOKS, "non_loss_data_func")
_PRETRAIN_OF_18 = ("cfg_container", *_PROVIDERS, "process_non_loss_data_func", *_HOOKS, "non_loss_data_func")


def _parse(kwargs: dict[str, Any]) -> Any:
    from megatron.training.arguments import parse_and_validate_args

    return parse_and_validate_args(**{name: kwargs.pop(name) for name in _PARSING if name in kwargs})


def _by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


def parse_first(original: Function) -> Function:
    def initialize_megatron(*args: Any, **kwargs: Any) -> Any:
        from megatron.training import global_vars

        if global_vars._GLOBAL_ARGS is not None:
            return original(*args, **kwargs)
        kwargs = _by_name(_OLD_INITIALIZE, args, kwargs)
        parsed = _parse(kwargs)
        if matches("==0.20.*"):
            global_vars.initialize_runtime_services(parsed, training=True)
        return original(**kwargs, **({"training": True} if matches(">=0.20") else {}))

    return initialize_megatron


def accept_every_order(original: Function) -> Function:
    from mcompat.patches.training.impl import run_config

    names = tuple(signature_of(original).parameters)

    def pretrain(*args: Any, **kwargs: Any) -> Any:
        if "cfg_container" not in kwargs and not (args and dataclasses.is_dataclass(args[0])):
            kwargs = _by_name(_OLD_PRETRAIN, args, kwargs)
            kwargs["cfg_container"] = run_config.from_arguments(_parse(kwargs))
        else:
            kwargs = _by_name(_PRETRAIN_OF_18 if len(args) > 2 and callable(args[2]) else names, args, kwargs)
        if matches(">=0.20") and run_config.is_derived():
            run_config.adopt(kwargs["cfg_container"])
        return original(**kwargs)

    return pretrain


PATCH = Patch(
    id="training-entry-points",
    symptom="TypeError: initialize_megatron() got an unexpected keyword argument 'extra_args_provider'",
    when=on(">=0.18"),
    actions=[
        wrap(_INITIALIZE, parse_first, needed=lacks_parameter("extra_args_provider")),
        wrap(_PRETRAIN, accept_every_order, needed=has_parameter("cfg_container")),
    ],
    covers=[*(f"{_INITIALIZE}({name})" for name in _PARSING), *(f"{_PRETRAIN}({name})" for name in _PARSING[:2])],
)
