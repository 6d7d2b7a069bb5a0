"""Hybrid context parallelism became dynamic context parallelism, and 0.21 dropped the old names.

0.19's `pretrain_gpt.py` uses them at every step: a function of `parallel_state`, a keyword of
`get_batch_on_this_tp_rank` and an entry of the parsed arguments. They mean the new ones. It can go when scripts use
those.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, alias, all_of, has_parameter, lacks_parameter, mentions, wrap
from mcompat.patches._declare import on

_GROUPS = "megatron.core.parallel_state:get_{}_data_context_parallel_groups"
_BATCH = "megatron.core.utils:get_batch_on_this_tp_rank"


def rename_keyword(original: Function) -> Function:
    def get_batch_on_this_tp_rank(*args: Any, **kwargs: Any) -> Any:
        if "is_hybrid_cp" in kwargs:
            kwargs["dynamic_cp"] = kwargs.pop("is_hybrid_cp")
        return original(*args, **kwargs)

    return get_batch_on_this_tp_rank


def keep_entry(original: Function) -> Function:
    def parse_args(*args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        vars(parsed).setdefault("hybrid_context_parallel", getattr(parsed, "dynamic_context_parallel", False))
        return parsed

    return parse_args


_RENAMED = all_of(has_parameter("dynamic_cp"), lacks_parameter("is_hybrid_cp"))
PATCH = Patch(
    id="hybrid-cp-names",
    symptom="ImportError: cannot import name 'get_hybrid_data_context_parallel_groups'",
    when=on(">=0.20"),
    actions=[
        alias(_GROUPS.format("hybrid"), _GROUPS.format("dynamic"), when=on(">=0.21")),
        wrap(_BATCH, rename_keyword, needed=_RENAMED),
        wrap("megatron.training.arguments:parse_args", keep_entry, confirm=mentions("add_megatron_arguments")),
    ],
    covers=[f"{_BATCH}(is_hybrid_cp)"],
)
