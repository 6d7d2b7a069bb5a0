"""From 0.20 `megatron.training` reads a run config, which only its own scripts set; earlier it read the arguments.

Where a program has set the arguments and no run config, as slime does, the config is built from them, and again
whenever one of them is assigned. On 0.21 the arguments get back the values that `validate_args` used to work out,
and `_build_tokenizer` and `get_load_checkpoint_path_by_args` take them alone. For such a program
`load_checkpoint` also does what it did up to 0.19: it restores the optimizer and the scheduler that it is given, which
it now leaves untouched without a word unless asked, and it takes `load_arg`.

It can go when frameworks set a run config.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from mcompat.engine import Function, Patch, add, has_parameter, mentions, signature_of, wrap
from mcompat.patches._declare import on

_GLOBALS = "megatron.training.global_vars"
_CHECKPOINTS = "megatron.training.checkpointing"


def from_arguments(original: Function) -> Function:
    from mcompat.patches.training.impl import run_config

    def get_run_config() -> Any:
        run_config.follow_arguments()
        return original()

    return get_run_config


def with_or_without_config(original: Function) -> Function:
    def _build_tokenizer(*given: Any) -> Any:
        from megatron.training.global_vars import get_run_config

        config, args = given if len(given) == 2 else (get_run_config(), *given)
        tokenizer = original(config, args)
        if getattr(args, "padded_vocab_size", None) is None:
            args.padded_vocab_size = config.tokenizer.padded_vocab_size
        return tokenizer

    return _build_tokenizer


def restore_everything(original: Function) -> Function:
    from mcompat.patches.training.impl import run_config

    signature = signature_of(original)

    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        from megatron.training.global_vars import get_args

        if not run_config.is_derived():
            return original(*args, **kwargs)
        if "load_arg" not in signature.parameters:
            if len(args) > 3 and isinstance(args[3], str):
                kwargs["load_arg"], args = args[3], (*args[:3], *args[4:])
            if "load_arg" in kwargs:
                kwargs["load_dir"] = getattr(get_args(), kwargs.pop("load_arg"))
        given = signature.bind(*args, **kwargs).arguments
        trains = given["optimizer"] is not None or given["opt_param_scheduler"] is not None
        run_config.copy_progress(to_arguments=False)
        result = original(*args, **{"restore_training_state": trains, **kwargs})
        run_config.copy_progress(to_arguments=True)
        return result

    return load_checkpoint


def save_progress(original: Function) -> Function:
    from mcompat.patches.training.impl import run_config

    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        if run_config.is_derived():
            run_config.copy_progress(to_arguments=False)
        return original(*args, **kwargs)

    return save_checkpoint


def get_load_checkpoint_path_by_args(args: Any, load_arg: str = "load") -> Any:
    from megatron.training.checkpointing import get_load_checkpoint_path

    return get_load_checkpoint_path(
        getattr(args, load_arg), SimpleNamespace(ckpt_step=getattr(args, "ckpt_step", None))
    )


PATCH = Patch(
    id="training-run-config",
    symptom="AssertionError: run config is not initialized.",
    when=on(">=0.20"),
    actions=[
        wrap(f"{_GLOBALS}:get_run_config", from_arguments, needed=mentions("_GLOBAL_RUN_CONFIG")),
        wrap(f"{_GLOBALS}:_build_tokenizer", with_or_without_config, needed=has_parameter("cfg"), when=on(">=0.21")),
        wrap(f"{_CHECKPOINTS}:load_checkpoint", restore_everything, needed=has_parameter("restore_training_state")),
        wrap(f"{_CHECKPOINTS}:save_checkpoint", save_progress, needed=mentions("get_train_state"), when=on(">=0.21")),
        add(
            f"{_CHECKPOINTS}:get_load_checkpoint_path_by_args",
            lambda: get_load_checkpoint_path_by_args,
            needed=lambda module: hasattr(module, "get_load_checkpoint_path"),
            when=on(">=0.21"),
        ),
    ],
    covers=[f"{_CHECKPOINTS}:load_checkpoint(load_arg)"],
)
