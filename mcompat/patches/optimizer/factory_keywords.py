"""`get_megatron_optimizer` gains keywords in 0.12, 0.14, 0.16 and 0.20.

`default_skip_embedding_weight_decay` works before 0.14. 0.11 takes either value of `use_gloo_process_groups`: it
always has those groups, and they carry only checkpoint traffic. `dump_param_to_param_group_map` and
`param_group_process_group` are refused unless they are None.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, signature_of, wrap

FACTORY = "megatron.core.optimizer:get_megatron_optimizer"
SKIP_EMBEDDINGS = "default_skip_embedding_weight_decay"
NONE_ONLY = {"dump_param_to_param_group_map": "0.16", "param_group_process_group": "0.20"}


def is_spared_decay(name: str, param: Any) -> bool:
    return "embedding" in name or name.endswith(".bias") or len(param.shape) == 1


def accept_keywords(original: Function) -> Function:
    own = signature_of(original).parameters
    has_conditions = "no_weight_decay_cond" in own

    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        for name, since in NONE_ONLY.items():
            if name not in own and kwargs.pop(name, None) is not None:
                refuse(f"get_megatron_optimizer({name}=...)", since=since)
        if "use_gloo_process_groups" not in own:
            kwargs.pop("use_gloo_process_groups", None)
        if has_conditions and SKIP_EMBEDDINGS not in own and kwargs.pop(SKIP_EMBEDDINGS, False):
            if len(args) > 2:
                args = (*args[:2], args[2] or is_spared_decay, *args[3:])
            else:
                kwargs["no_weight_decay_cond"] = kwargs.get("no_weight_decay_cond") or is_spared_decay
        return original(*args, **kwargs)

    return get_megatron_optimizer


PATCH = Patch(
    id="optimizer-factory-keywords",
    symptom="TypeError: get_megatron_optimizer() got an unexpected keyword argument 'use_gloo_process_groups'",
    when={"megatron-core": ">=0.11,<0.20"},
    actions=[wrap(FACTORY, accept_keywords, needed=lacks_parameter(*NONE_ONLY))],
    covers=[f"{FACTORY}(use_gloo_process_groups)", f"{FACTORY}({SKIP_EMBEDDINGS})"],
    refuses=[f"{FACTORY}({name})" for name in NONE_ONLY],
)
