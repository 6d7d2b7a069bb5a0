"""Weight the router's balancing losses and z-loss as 0.21 does, in every layout. Opt-in: it changes the gradients.

To 0.15 they are divided by the context-parallel size. With `calculate_per_token_loss`, 0.11 does not weight them by
tokens at all, and 0.12 to 0.18 weight them by one rank's tokens, which divides them by the tensor- and context-parallel
sizes; 0.16 to 0.18 also divide `seq_aux_loss` by the micro-batch size. With a padding mask, 0.16 to 0.19 take the count
from the wrong group. The logged values stay as they are.

Leave it off if you raised the coefficients to make up for this.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, signature_of, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument
from mcompat.patches.pipeline._losses import wrap_loss_step
from mcompat.versions import matches

ROUTER = "megatron.core.transformer.moe.router:TopKRouter"


def set_scale(original: Function) -> Function:
    configuration, microbatches = Argument(original, "config"), Argument(original, "num_microbatches")
    group_size = Argument(original, "cp_group_size")

    def step(*args: Any, **kwargs: Any) -> Any:
        result, config = original(*args, **kwargs), configuration.get(args, kwargs)
        if getattr(config, "num_moe_experts", None) is None:
            return result
        import torch
        from megatron.core import parallel_state
        from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

        ranks = group_size.get(args, kwargs) or parallel_state.get_context_parallel_world_size()
        if ranks > 1 or config.calculate_per_token_loss:
            # Set afresh and not multiplied, so that a framework's own fix of the schedule is not applied twice.
            scale = torch.ones(1, device=torch.cuda.current_device())
            scale = config.grad_scale_func(scale) if config.grad_scale_func else scale
            per_microbatch = scale * ranks / microbatches.get(args, kwargs)
            MoEAuxLossAutoScaler.set_loss_scale(scale if config.calculate_per_token_loss else per_microbatch)
        return result

    return step


def _ranks(router: Any) -> int:
    """That share a micro-batch's tokens."""
    from megatron.core.parallel_state import get_tensor_and_context_parallel_world_size

    group = getattr(router, "tp_cp_group", None)
    return int(group.size() if group else get_tensor_and_context_parallel_world_size())


def _lacking(router: Any, tokens: int) -> int:
    """0.11 leaves out this rank's tokens, and so does not have the attribute."""
    return _ranks(router) * (1 if hasattr(router, "calculate_per_token_loss") else tokens)


def _weighted(loss: Any, factor: Any) -> Any:
    if loss.requires_grad:
        loss.register_hook(lambda gradient: gradient * factor)
    return loss


def weight_z_loss(original: Function) -> Function:
    def apply_z_loss(self: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        if not (config.calculate_per_token_loss and config.moe_z_loss_coeff):
            return original(self, logits, *args, **kwargs)
        with _shadow.attribute(config, "moe_z_loss_coeff", config.moe_z_loss_coeff * _lacking(self, len(logits))):
            return original(self, logits, *args, **kwargs)

    return apply_z_loss


def weight_computed_loss(original: Function) -> Function:
    def apply_load_balancing_loss(self: Any, activation: Any, load_balancing_loss_func: Function) -> Any:
        if not self.config.calculate_per_token_loss:
            return original(self, activation, load_balancing_loss_func)
        factor = _lacking(self, len(activation))
        if self.config.moe_token_dispatcher_type == "alltoall_seq":  # its router sees the gathered sequence
            factor /= self.config.tensor_model_parallel_size
        return original(self, activation, lambda **kwargs: _weighted(load_balancing_loss_func(**kwargs), factor))

    return apply_load_balancing_loss


def weight_given_loss(original: Function) -> Function:
    signature, multiplies = signature_of(original), matches(">=0.19")

    def attach_and_log_load_balancing_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.config.calculate_per_token_loss:
            return original(self, *args, **kwargs)
        call = signature.bind(self, *args, **kwargs).arguments
        mine, used = len(call["activation"]), call.get("valid_token_count")
        wanted = vars(self).get("_mcompat_tokens", mine * _ranks(self))
        used = (mine if used is None else used) * (_ranks(self) if multiplies else 1)
        _weighted(call["aux_loss"], wanted / (used + (used == 0)))
        return original(self, *args, **kwargs)

    return attach_and_log_load_balancing_loss


def count_real_tokens(original: Function) -> Function:
    mask = Argument(original, "padding_mask")

    def routing(*args: Any, **kwargs: Any) -> Any:
        self, padding = args[0], mask.get(args, kwargs)
        if padding is None or not (self.config.calculate_per_token_loss and self.training):
            return original(*args, **kwargs)
        import torch

        torch.distributed.all_reduce(tokens := (~padding).sum(), group=self.tp_cp_group)
        with _shadow.attribute(self, "_mcompat_tokens", tokens):
            return original(*args, **kwargs)

    return routing


_ATTACHES = mentions("MoEAuxLossAutoScaler")
PATCH = Patch(
    id="moe-loss-scale",
    symptom="The router's gradient changes with the tensor- or context-parallel size",
    when=on(">=0.11,<0.20"),
    opt_in=True,
    kind="alignment",
    actions=[
        *wrap_loss_step(set_scale, before="0.16"),
        wrap(f"{ROUTER}.apply_z_loss", weight_z_loss, needed=_ATTACHES, when=on("<0.19")),
        wrap(f"{ROUTER}.apply_load_balancing_loss", weight_computed_loss, needed=_ATTACHES, when=on("<0.14")),
        wrap(f"{ROUTER}.attach_and_log_load_balancing_loss", weight_given_loss, needed=_ATTACHES, when=on(">=0.14")),
        wrap(f"{ROUTER}.routing", count_real_tokens, confirm=mentions("apply_z_loss"), when=on(">=0.16")),
    ],
)
