import torch

from tests.core.attention import batches
from tests.support import models
from tests.support.examples import example


@example("rotary-keywords")
def rotary_keywords():
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.packed_seq_params import PackedSeqParams

    return RotaryEmbedding(4, 1.0), (8,), {"packed_seq_params": PackedSeqParams(qkv_format="thd")}


@example("packed-attention packed-fused-rope")
def packed_attention():
    layer = batches.build().decoder.layers[0].self_attention
    keywords = {"rotary_pos_emb": torch.randn(5, 1, 1, 16), "packed_seq_params": batches.params([3, 5])}
    return layer, (torch.randn(8, 1, 16), None), keywords


@example("apply-rotary-cp-group apply-rotary-mla-default")
def rotation():
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    return apply_rotary_pos_emb, (torch.randn(4, 1, 2, 4), torch.randn(4, 1, 1, 4), models.config()), {"cp_group": None}


@example("fused-attention")
def fused_attention():
    core_attention = batches.build().decoder.layers[0].self_attention.core_attention
    return core_attention, (torch.randn(8, 2, 4, 16), *torch.randn(2, 8, 2, 2, 16), None), {}
