"""Translate each form of `get_batch_on_this_cp_rank` into the installed one."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, refuse, signature_of
from mcompat.patches.groups.impl.defaults import same_group
from mcompat.patches.pipeline.impl.position import parallel_state

_NAME = "get_batch_on_this_cp_rank"
# The two flags differ in what they do when true, so only false is translated.
_FLAGS = {"is_hybrid_cp": ("0.18", "0.20"), "dynamic_cp": ("0.21", None)}
_OPTIONS = {**_FLAGS, "use_per_sequence_balancing": ("0.19", None), "use_contiguous_cp": ("0.20", None)}
_READ_ONLY_WITH_A_FLAG = ("hybrid_cp_group_func", "dynamic_cp_group_func")
_AFTER_THE_FLAG = ("cp_group", "hybrid_cp_group_func", "use_per_sequence_balancing", "use_contiguous_cp")


def translating(original: Function) -> Function:
    own = signature_of(original).parameters
    own_flag = next((flag for flag in _FLAGS if flag in own), None)

    def get_batch_on_this_cp_rank(*args: Any, **kwargs: Any) -> Any:
        batch, rest = (args[0], args[1:]) if args else (kwargs.pop("batch"), ())
        flag_by_position = bool(rest) and isinstance(rest[0], int)
        if flag_by_position and own_flag:
            return original(batch, *rest, **_without_foreign(kwargs))
        has_flag = flag_by_position or any(flag in kwargs for flag in _FLAGS)
        if flag_by_position:
            kwargs["is_hybrid_cp"], rest = rest[0], rest[1:]
        kwargs.update({_AFTER_THE_FLAG[index]: value for index, value in enumerate(rest)})
        kwargs = _without_foreign(kwargs)
        if batch.get("cu_seqlens") is not None and bool(own_flag) != has_flag:
            releases: dict[str, Any] = {"since": "0.18"} if has_flag else {"why": "pass the flag that 0.18 added"}
            refuse(f"{_NAME}() in this form on a batch with cu_seqlens", **releases)
        if own_flag:
            kwargs.setdefault(own_flag, False)
            if not has_flag and kwargs.get("cp_group") is None:
                kwargs["cp_group"] = parallel_state().get_context_parallel_group(check_initialized=False)
                if kwargs["cp_group"] is None:  # no groups yet, so nothing to split over
                    return batch
        elif "cp_group" not in own:
            group = kwargs.pop("cp_group", None)
            if group is not None and not same_group(group, parallel_state().get_context_parallel_group()):
                refuse(f"{_NAME}(cp_group=) with a group other than the default one", since="0.16")
        return original(batch, **kwargs)

    def _without_foreign(kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in _OPTIONS.keys() - own.keys():
            if kwargs.pop(name, False):
                refuse(f"{_NAME}({name}=True)", since=_OPTIONS[name][0], until=_OPTIONS[name][1])
        for name in set(_READ_ONLY_WITH_A_FLAG) - own.keys():
            kwargs.pop(name, None)
        return kwargs

    return get_batch_on_this_cp_rank
