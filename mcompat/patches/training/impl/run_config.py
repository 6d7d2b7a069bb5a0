"""The run config of 0.20 and later, for a program that has only the parsed arguments."""

from __future__ import annotations

import warnings
from typing import Any

from mcompat.versions import matches

_PROGRESS = ("consumed_train_samples", "consumed_valid_samples", "skipped_train_samples")
# `validate_args` worked these out up to 0.20, and frameworks build their optimizer and scheduler from them.
_ONCE_IN_ARGUMENTS = {
    "scheduler": "start_weight_decay end_weight_decay",
    "optimizer": "optimizer main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype"
    " use_layer_wise_distributed_optimizer apply_wd_to_qk_layernorm",
    "checkpoint": "async_save",
}


class _Derived:
    config: Any = None
    arguments: dict[str, Any] = {}  # noqa: RUF012 - as they were when `config` was built


def from_arguments(args: Any) -> Any:
    from megatron.training.argument_utils import pretrain_cfg_container_from_args

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*It is recommended to use a ModelConfig")
        return pretrain_cfg_container_from_args(args)


def is_derived() -> bool:
    """Whether the program has set arguments but no run config of its own."""
    from megatron.training import global_vars

    held = global_vars._GLOBAL_RUN_CONFIG
    return global_vars._GLOBAL_ARGS is not None and (held is None or held is _Derived.config)


def follow_arguments() -> None:
    """Such programs steer Megatron by assigning to the arguments, so the config is built again after each change."""
    from megatron.training import global_vars

    if not is_derived():
        return
    now, before = vars(global_vars._GLOBAL_ARGS), _Derived.arguments
    for name in _PROGRESS:
        now.setdefault(name, 0)
    unchanged = now.keys() == before.keys() and all(value is before[name] for name, value in now.items())
    if unchanged and global_vars._GLOBAL_RUN_CONFIG is not None:
        return
    global_vars._GLOBAL_RUN_CONFIG = None  # building one reads the one before
    config = from_arguments(global_vars._GLOBAL_ARGS)
    if matches(">=0.21"):
        config.finalize()
        for section, names in _ONCE_IN_ARGUMENTS.items():
            now.update({name: getattr(getattr(config, section), name) for name in names.split()})
    global_vars._GLOBAL_RUN_CONFIG = _Derived.config = config
    _Derived.arguments = dict(now)


def adopt(config: Any) -> None:
    """What a script of 0.20 or later does between building its config and calling `pretrain`."""
    from megatron.training import argument_utils, global_vars

    global_vars._GLOBAL_RUN_CONFIG = config
    if matches("<0.21"):
        args = global_vars.get_args()
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)


def copy_progress(to_arguments: bool) -> None:
    """0.21 counts samples in a train state, where earlier releases count them in the arguments."""
    from megatron.training import global_vars

    if matches("<0.21"):
        return
    if global_vars.get_train_state() is None:
        global_vars._set_train_state()
    state, args = global_vars.get_train_state(), global_vars.get_args()
    source, target = (state, args) if to_arguments else (args, state)
    for name in _PROGRESS:
        setattr(target, name, getattr(source, name, 0))
