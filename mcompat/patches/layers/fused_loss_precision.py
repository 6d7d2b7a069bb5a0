"""Keep the precision of the fused cross-entropy's gradient, as 0.20 does. Opt-in: it changes the gradients.

To 0.19 it is rounded to bf16, whatever the logits' type. Logits of another type go to the unfused function, which is
the same arithmetic without that rounding.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def unfused_unless_bf16(original: Function) -> Function:
    def fused_vocab_parallel_cross_entropy(vocab_parallel_logits: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        import torch
        from megatron.core import parallel_state, tensor_parallel

        # The unfused function of these releases knows the global group alone.
        groups = [group for group in (*args, *kwargs.values()) if group is not None]
        is_global = groups in ([], [parallel_state.get_tensor_model_parallel_group(check_initialized=False)])
        if vocab_parallel_logits.dtype == torch.bfloat16 or not is_global:
            return original(vocab_parallel_logits, target, *args, **kwargs)
        return tensor_parallel.vocab_parallel_cross_entropy(vocab_parallel_logits, target)

    return fused_vocab_parallel_cross_entropy


PATCH = Patch(
    id="fused-loss-precision",
    symptom="With cross_entropy_loss_fusion, fp32 gradients differ by 0.2% from those without",
    when={"megatron-core": ">=0.11,<0.20"},
    opt_in=True,
    kind="alignment",
    actions=[
        wrap(
            "megatron.core.fusions.fused_cross_entropy:fused_vocab_parallel_cross_entropy",
            unfused_unless_bf16,
            needed=has_parameter("vocab_parallel_logits"),
        )
    ],
)
