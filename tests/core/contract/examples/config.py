import torch

from tests.core.contract.examples import example
from tests.support import models


@example("moe-router-dtype")
def router_in_double_precision():
    config = models.config(num_moe_experts=2, moe_token_dispatcher_type="alltoall", moe_router_dtype="fp64")
    return models.gpt(config).decoder.layers[0].mlp.router.gating, (torch.ones(2, 16),), {}


@example("packed-seq-params-fields")
def packed_sequences_with_a_later_field():
    from megatron.core.packed_seq_params import PackedSeqParams

    def length(boundaries):
        return PackedSeqParams(cu_seqlens_q=boundaries, local_cp_size=None, tp_cp_group=None).cu_seqlens_q[-1]

    return length, (torch.tensor([0, 3]),), {}
