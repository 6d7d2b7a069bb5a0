"""Multi-latent attention (MLA) takes packed batches on 0.11 to 0.13, with padding and under context parallelism.

0.11 and 0.12 hand their rope and TransformerEngine a batch axis that neither expects. All three rotate by
`cu_seqlens_q` where the tokens lie at `cu_seqlens_q_padded`, and cut the rotary table for context parallelism as if the
batch were one sequence; 0.13's fused kernel does both without an error.

The patch gathers a row of the table for each token, and lets Megatron project and rotate the batch as one row.
A framework's own `get_query_key_value_tensors` is left alone.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, has_parameter, wrap
from mcompat.patches.attention._shared import Argument, is_megatrons, packs_locally, segments_rotate_as_megatron
from mcompat.versions import matches

_TARGET = "megatron.core.transformer.multi_latent_attention:MLASelfAttention.get_query_key_value_tensors"


def project_as_one_row(original: Function) -> Function:
    packing = Argument(original, "packed_seq_params")
    drops_batch_axis = matches(">=0.13")

    def release_is_right(layer: Any, params: Any) -> bool:
        if layer.config.context_parallel_size > 1:
            return False
        gathers = packs_locally(layer) and segments_rotate_as_megatron()
        return gathers or (drops_batch_axis and params.cu_seqlens_q_padded is None)

    def get_query_key_value_tensors(*args: Any, **kwargs: Any) -> Any:
        layer, params = args[0], packing.get(args, kwargs)
        if params is None or params.qkv_format != "thd" or release_is_right(layer, params):
            return original(*args, **kwargs)
        from mcompat.patches.attention.impl.latent_rows import rows_for_tokens

        args = packing.set(args, kwargs, None)
        with rows_for_tokens(layer, params):
            return tuple(part.squeeze(1) for part in original(*args, **kwargs))

    return get_query_key_value_tensors


PATCH = Patch(
    id="packed-latent-attention",
    symptom="RuntimeError: The size of tensor a must match the size of tensor b, in packed MLASelfAttention",
    when={"megatron-core": ">=0.11,<0.14"},
    actions=[wrap(_TARGET, project_as_one_row, needed=all_of(has_parameter("packed_seq_params"), is_megatrons))],
)
