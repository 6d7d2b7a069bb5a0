"""Names that 0.19's `pretrain_gpt.py` uses in every run, and that 0.20 and 0.21 changed.

Hybrid context parallelism became dynamic context parallelism: in a function of `parallel_state`, in keywords of
`get_batch_on_this_tp_rank` and `GPTDatasetConfig`, and in the parsed arguments. There, `logits_load_dir` also became
`logits_load_directory`. The old names mean the new ones. It can go when scripts use those.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Patch, alias, all_of, has_parameter, lacks_parameter, mentions, wrap
from mcompat.patches._declare import on

_GROUPS = "megatron.core.parallel_state:get_{}_data_context_parallel_groups"
_BATCH = "megatron.core.utils:get_batch_on_this_tp_rank"
_ENTRIES = {"hybrid_context_parallel": "dynamic_context_parallel", "logits_load_dir": "logits_load_directory"}
_DATASET = "megatron.core.datasets.gpt_dataset:GPTDatasetConfig"


def renamed(target: str, old: str, new: str, range_: str) -> Action:
    def make(original: Function) -> Function:
        def function(*args: Any, **kwargs: Any) -> Any:
            if old in kwargs:
                kwargs[new] = kwargs.pop(old)
            return original(*args, **kwargs)

        return function

    return wrap(target, make, needed=all_of(has_parameter(new), lacks_parameter(old)), when=on(range_))


def keep_entries(original: Function) -> Function:
    def parse_args(*args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        for old, new in _ENTRIES.items():
            if hasattr(parsed, new) and not hasattr(parsed, old):
                setattr(parsed, old, getattr(parsed, new))
        return parsed

    return parse_args


PATCH = Patch(
    id="training-script-names",
    symptom="ImportError: cannot import name 'get_hybrid_data_context_parallel_groups'",
    when=on(">=0.20"),
    actions=[
        alias(_GROUPS.format("hybrid"), _GROUPS.format("dynamic"), when=on(">=0.21")),
        renamed(_BATCH, "is_hybrid_cp", "dynamic_cp", ">=0.20"),
        renamed(f"{_DATASET}.__init__", "hybrid_context_parallel", "dynamic_context_parallel", ">=0.21"),
        wrap("megatron.training.arguments:parse_args", keep_entries, confirm=mentions("add_megatron_arguments")),
    ],
    covers=[f"{_BATCH}(is_hybrid_cp)", f"{_DATASET}(hybrid_context_parallel)"],
)
