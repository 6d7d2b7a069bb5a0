"""Multi-latent attention has two wrong gradients under tensor parallelism, on every release.

All heads share one rotary key, and each rank passes back only its own heads' gradient for it. Megatron sums the shares
only for a replicated down projection under sequence parallelism, which is TransformerEngine's from 0.14. The patch sums
them in the other cases, with one all-reduce of that key a layer.

Without sequence parallelism, `qk_layernorm` sums the gradient of a separate `q_layernorm` over the ranks, though the
one in this attention already has it whole. It is left alone.

It can go when Megatron does both.
"""

from __future__ import annotations

import functools
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on

ID = "mla-tensor-parallel-gradients"
MODULE = "megatron.core.transformer.multi_latent_attention"
_SUMS = mentions("copy_to_tensor_model_parallel_region")


def _add_other_ranks(width: int, group: Any, gradient: Any) -> Any:
    """The heads' gradients are summed on the way back, so the first head can carry the other ranks' share."""
    import torch

    mine = gradient[..., -width:].sum(-2, dtype=torch.float32)
    torch.distributed.all_reduce(everyone := mine.clone(), group=group)
    gradient = gradient.clone()
    gradient[..., 0, -width:] += everyone - mine
    return gradient


def _watch_the_key(group: Any, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    key = args[1] if args[1:] else kwargs["key"]
    if key.requires_grad:
        corrected(ID, "the gradient of the rotary key would come from one rank's heads alone")
        width = attention.config.qk_pos_emb_head_dim
        key.register_hook(functools.partial(_add_other_ranks, width, group or get_tensor_model_parallel_group()))


def sum_the_shared_key(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config, fused = self.config, getattr(self, "linear_qkv_down_proj", None)
        if config.tensor_model_parallel_size == 1 or not config.qk_pos_emb_head_dim:
            return
        width = config.kv_lora_rank + config.qk_pos_emb_head_dim + (config.q_lora_rank if fused else 0)
        is_split = len((fused or self.linear_kv_down_proj).weight) < width
        if (is_split or not config.sequence_parallel) and not _SUMS(type(self).get_query_key_value_tensors):
            # On the core attention, since frameworks replace this layer's methods.
            hook = functools.partial(_watch_the_key, getattr(self, "tp_group", None))
            self.core_attention.register_forward_pre_hook(hook, with_kwargs=True)

    return __init__


def spare_the_query_norm(original: Function) -> Function:
    def all_reduce(model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.sequence_parallel or not getattr(config, "multi_latent_attention", False):
            return original(model, config, *args, **kwargs)
        with _shadow.attribute(config, "qk_layernorm", False):
            return original(model, config, *args, **kwargs)

    return all_reduce


PATCH = Patch(
    id=ID,
    symptom="With multi-latent attention, the gradients change with the tensor-parallel size",
    when=on(">=0.11"),
    kind="correction",
    actions=[
        *(
            wrap(f"{MODULE}:{name}.__init__", sum_the_shared_key, confirm=mentions("kv_lora_rank"), when=on(releases))
            for name, releases in (("MLASelfAttention", ""), ("FusedMLASelfAttention", ">=0.17"))
        ),
        *(
            wrap(
                f"megatron.core.distributed.finalize_model_grads:_allreduce_{kind}_grads",
                spare_the_query_norm,
                needed=not_(mentions("multi_latent_attention")),
                when=on(releases),
            )
            for kind, releases in (("layernorm", "<0.13"), ("non_tensor_model_parallel", ">=0.13"))
        ),
    ],
)
