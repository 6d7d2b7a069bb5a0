"""To 0.13, `optimizer.step()` hangs if one pipeline stage has no experts while another has them in groups of their own.

That stage gets no optimizer for experts, and so never joins the sum for their gradient norm. It gets an empty one, as
on 0.14. The distributed optimizer of 0.12 and 0.13 needs none. The patch can go when 0.14 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.versions import matches


def add_an_empty_group(original: Function) -> Function:
    sums_once = matches(">=0.12")

    def _get_param_groups_and_buffers(model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        groups, buffers = original(model_chunks, *args, **kwargs)
        if kwargs.get("buffer_name") != "expert_parallel_buffers":
            return groups, buffers
        import torch
        from megatron.core import parallel_state

        config, stages = kwargs["config"], parallel_state.get_pipeline_model_parallel_group()
        has_experts = getattr(getattr(model_chunks[0], "config", None), "num_moe_experts", None)
        if not has_experts or isinstance(stages, list) or (sums_once and config.use_distributed_optimizer):
            return groups, buffers
        if stages.size() > 1:
            count = torch.tensor([len(groups)], device=torch.cuda.current_device())
            torch.distributed.all_reduce(count, group=stages)
            if count and not groups:
                rates = {"lr_mult": 1.0, "max_lr": config.lr, "min_lr": config.min_lr, "is_decoupled_lr": False}
                groups = [{"params": [], "wd_mult": 1.0, "is_expert_parallel": True, **rates}]
        return groups, buffers

    return _get_param_groups_and_buffers


def clip_nothing(original: Function) -> Function:
    def clip_grad_by_total_norm_fp32(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        # The fused kernels take no empty list.
        return None if isinstance(parameters, list) and not parameters else original(parameters, *args, **kwargs)

    return clip_grad_by_total_norm_fp32


PATCH = Patch(
    id="stage-without-experts",
    symptom="With expert parallelism and a first stage of dense layers, optimizer.step() never returns",
    when={"megatron-core": ">=0.11,<0.14"},
    actions=[
        wrap(
            "megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32",
            clip_nothing,
            needed=has_parameter("parameters"),
        ),
        wrap(
            "megatron.core.optimizer:_get_param_groups_and_buffers",
            add_an_empty_group,
            needed=has_parameter("buffer_name"),
        ),
    ],
)
