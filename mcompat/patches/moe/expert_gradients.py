"""To 0.18, the experts' parameters are treated as if they had the model's tensor-parallel layout.

Without expert parallelism but with an `expert_tensor_parallel_size` of their own, their gradients are summed over the
wrong ranks, and the copies of an expert drift apart; the local layers of 0.11 and 0.12 can also raise. They are marked
for the experts' groups, as on 0.19. The optimizer then has a part of its own for them, so its state from such a run
does not load; the weights do.

The gradient norm leaves out, on every tensor-parallel rank but the first, those experts' parameters that are not marked
as split, among them all of TransformerEngine's grouped ones, and so clips too little. Each is counted once. The mark
that Megatron and frameworks read is left as it is.

It can go when 0.19 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap

ID = "expert-gradient-groups"
LAYERS = "megatron.core.tensor_parallel.layers"
_COUNTS = "mcompat_counts_in_norm"


def mark_experts(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = self.config
        if config.tensor_model_parallel_size == config.expert_tensor_parallel_size == 1:
            return
        from megatron.core.parallel_state import get_expert_tensor_parallel_rank

        group = getattr(self.token_dispatcher, "tp_group", None)
        is_first = (group.rank() if group else get_expert_tensor_parallel_rank()) == 0
        own_layout = config.expert_tensor_parallel_size != config.tensor_model_parallel_size
        for module in self.experts.modules():
            if own_layout and type(module).__module__ == LAYERS:
                module.explicit_expert_comm = True  # or 0.11 and 0.12 communicate over the model's group
        for name, parameter in self.experts.named_parameters():
            setattr(parameter, _COUNTS, is_first or "linear_fc2.bias" not in name)
            if own_layout and getattr(parameter, "allreduce", True):
                corrected(ID, "the experts' gradients would be summed over the wrong ranks")
                parameter.allreduce = False

    return __init__


def pass_the_mark_on(original: Function) -> Function:
    def copy_tensor_model_parallel_attributes(destination_tensor: Any, source_tensor: Any) -> None:
        original(destination_tensor, source_tensor)
        if hasattr(source_tensor, _COUNTS):
            setattr(destination_tensor, _COUNTS, getattr(source_tensor, _COUNTS))

    return copy_tensor_model_parallel_attributes


def follow_the_mark(original: Function) -> Function:
    def param_is_not_tensor_parallel_duplicate(param: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(param, *args, **kwargs)
        if getattr(param, _COUNTS, answer) == answer:
            return answer
        corrected(ID, "the gradient norm would not count each expert once")
        return not answer

    return param_is_not_tensor_parallel_duplicate


PATCH = Patch(
    id=ID,
    symptom="Under tensor parallelism the experts' gradients, or the gradient norm, differ from one rank's",
    when={"megatron-core": ">=0.11,<0.19"},
    kind="correction",
    actions=[
        wrap("megatron.core.transformer.moe.moe_layer:MoELayer.__init__", mark_experts, needed=mentions("experts")),
        wrap(f"{LAYERS}:copy_tensor_model_parallel_attributes", pass_the_mark_on, confirm=mentions("setattr")),
        wrap(f"{LAYERS}:param_is_not_tensor_parallel_duplicate", follow_the_mark, needed=not_(mentions("allreduce"))),
    ],
)
