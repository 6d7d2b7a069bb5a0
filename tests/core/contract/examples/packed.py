from tests.core.contract.examples import example


@example("rotary-keywords")
def rotary_keywords():
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.packed_seq_params import PackedSeqParams

    return RotaryEmbedding(4, 1.0), (8,), {"packed_seq_params": PackedSeqParams(qkv_format="thd")}
