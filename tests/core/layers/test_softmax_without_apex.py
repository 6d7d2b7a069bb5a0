import pytest
import torch

from tests.support.examples import example
from tests.support.processes import patched, stock

SCORES = torch.randn(2, 4, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
FUTURE = torch.ones(32, 32, dtype=torch.bool).triu(1)


@example("without-apex-softmax")
def fused_softmax():
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.utils import attention_mask_func

    softmax = FusedScaleMaskSoftmax(False, True, AttnMaskType.causal, True, attention_mask_func, True, None)
    return softmax(SCORES.clone(), FUTURE[None, None])


def test_a_shape_that_apex_would_take_runs_in_torch():
    expected = SCORES.float().masked_fill(FUTURE, -torch.inf).softmax(-1).bfloat16()
    torch.testing.assert_close(patched(fused_softmax), expected)
    with pytest.raises(ModuleNotFoundError, match="scaled_masked_softmax_cuda"):
        stock(fused_softmax)
