"""0.16 and later roll these cases by themselves, and so vouch for the expected values."""

import pytest
import torch

from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.support import models
from tests.support.processes import patched, stock


def packing(*bounds, padded=None):
    from megatron.core.packed_seq_params import PackedSeqParams

    padded = padded and torch.tensor(padded, dtype=torch.int32)
    bounds = torch.tensor(bounds, dtype=torch.int32)
    return PackedSeqParams(qkv_format="thd", cu_seqlens_q=bounds, cu_seqlens_q_padded=padded)


def roll_on_one_rank():
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    tokens, packed = torch.arange(1, 7)[None], packing(0, 2, 3, 6)
    rolled, total = roll_tensor(tokens, shifts=-1, dims=-1, cp_group=None, packed_seq_params=packed)
    assert (rolled.tolist(), total) == ([[2, 0, 0, 5, 6, 0]], 13)
    rolled, total = roll_tensor(tokens, return_sum=False)
    assert (rolled.tolist(), total) == ([[2, 3, 4, 5, 6, 0]], None)
    rolled, _ = roll_tensor(tokens > 5, packed_seq_params=packed, fill_value=True)
    assert rolled.int().tolist() == [[0, 1, 1, 0, 1, 1]]
    assert tokens.tolist() == [[1, 2, 3, 4, 5, 6]]
    if not matches(">=0.16,<0.20"):  # those ignore the padding
        rolled, _ = roll_tensor(tokens, packed_seq_params=packing(0, 2, 5, padded=[0, 3, 6]))
        assert rolled.tolist() == [[2, 0, 0, 5, 6, 0]]
    if matches("<0.20"):
        with pytest.raises(UnsupportedError, match="cp_layout='contiguous'"):
            roll_tensor(tokens, cp_layout="contiguous")
    if matches("<0.16"):
        with pytest.raises(UnsupportedError, match="shifts=1"):
            roll_tensor(tokens, 1, packed_seq_params=packed)
        with pytest.raises(UsageError, match="describes 9 tokens"):
            roll_tensor(tokens, packed_seq_params=packing(0, 9))


def test_one_rank():
    with pytest.raises((ImportError, TypeError, ValueError), match=r"multi_token_prediction|roll_tensor"):
        stock(roll_on_one_rank)
    patched(roll_on_one_rank)


def roll_across_ranks():
    from megatron.core import parallel_state as mpu
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    models.initialize(context_parallel_size=2)
    group = mpu.get_context_parallel_group()
    whole = torch.tensor([[[1, 2, 7, 8]], [[3, 4, 5, 6]]][group.rank()])
    two = torch.tensor([[[1, 4, 11, 12, 17, 18]], [[2, 3, 13, 14, 15, 16]]][group.rank()])  # 1 to 4, and 11 to 18
    return (
        roll_tensor(whole, cp_group=group)[0].tolist(),
        roll_tensor(two, cp_group=group, packed_seq_params=packing(0, 4, 12))[0].tolist(),
    )


def test_two_ranks():
    assert patched(roll_across_ranks, ranks=2) == [
        ([[2, 3, 8, 0]], [[2, 0, 12, 13, 18, 0]]),
        ([[4, 5, 6, 7]], [[3, 4, 14, 15, 16, 17]]),
    ]
