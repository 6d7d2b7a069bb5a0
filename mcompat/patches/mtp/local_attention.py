"""Multi-token prediction shifts its tokens wrongly in two layouts that the local attention now takes.

On 0.12 and 0.13 it ignores context parallelism, and on 0.16 to 0.19 the padding between packed sequences, so it would
train on wrong labels without an error. Both are refused. With TransformerEngine's attention nothing changes.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, refuse, wrap
from mcompat.patches.attention._shared import Argument, packs_locally

_BLOCK = "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionBlock.forward"


def refuse_ranks(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.context_parallel_size > 1 and any("mcompat_cp_group" in vars(m) for m in self.modules()):
            why = "this release shifts the tokens within one rank's share"
            refuse("multi-token prediction under context parallelism", since="0.14", why=why)
        return original(self, *args, **kwargs)

    return forward


def refuse_padding(original: Function) -> Function:
    packing, hidden = Argument(original, "packed_seq_params"), Argument(original, "hidden_states")

    def forward(*args: Any, **kwargs: Any) -> Any:
        params = packing.get(args, kwargs)
        if params is not None and (layer := next(filter(packs_locally, args[0].modules()), None)) is not None:
            from mcompat.patches.attention.impl.boundaries import checked

            layout = checked(params, layer.core_attention, hidden.get(args, kwargs).device).cu_seqlens_q.mcompat_layout
            if any(slot.length < slot.size for slot in layout.slots):
                why = "this release shifts the tokens by cu_seqlens_q, so count the padding there too"
                refuse("multi-token prediction with padding between packed sequences", since="0.20", why=why)
        return original(*args, **kwargs)

    return forward


PATCH = Patch(
    id="local-attention-mtp",
    symptom="A wrong multi-token prediction loss, and no message, under context parallelism or with padded sequences",
    when={"megatron-core": ">=0.12,<0.20"},
    actions=[
        wrap(_BLOCK, refuse_ranks, confirm=mentions("roll_tensor"), when={"megatron-core": "<0.14"}),
        wrap(_BLOCK, refuse_padding, needed=has_parameter("packed_seq_params"), when={"megatron-core": ">=0.16"}),
    ],
)
