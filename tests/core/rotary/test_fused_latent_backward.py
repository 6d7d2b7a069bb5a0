"""The steps before the Triton kernel. tests/gpu/test_backend.py compares the kernel's gradients with unfused rope's."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.examples import example
from tests.support.processes import patched, stock

pytestmark = pytest.mark.core("==0.13.*")


@example("fused-latent-backward", "Q")
@example("fused-latent-backward", "KV")
def where_it_stops(part):
    """The line that raises. Without Triton, at best the kernel's launch."""
    from megatron.core.fusions import fused_mla_yarn_rope_apply as kernels

    widths = {"qk_head_dim": 4, "k_dim": 4, "emb_dim": 4, "v_dim": 8}
    ctx = SimpleNamespace(saved_tensors=(None, None), cu_seqlens_q=None, cu_seqlens_kv=None, **widths)
    heads_first = torch.ones(2, 3, 5, 8).permute(2, 0, 1, 3)  # as unfused attention leaves them
    with pytest.raises((RuntimeError, TypeError)) as caught:
        getattr(kernels, f"ApplyMLARotaryEmb{part}").backward(ctx, *[heads_first] * len(part))
    return str(caught.traceback[-1].statement)


@pytest.mark.parametrize("part", ["Q", "KV"])
def test_a_strided_gradient_reaches_the_kernel(part):
    assert ".view(-1" in stock(where_it_stops, part)
    assert "_kernel[grid](" in patched(where_it_stops, part)
