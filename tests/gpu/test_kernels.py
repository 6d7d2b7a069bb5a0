"""The norm and rope kernels at real models' widths, with more rows than programs, against float64."""

import pytest
import torch
from torch.nn.functional import rms_norm

from tests.support.gpu import torch_on_gpu

ROWS, EPS = 2501, 1e-6
each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def worst_error(kernel, formula, shapes, dtype):
    """Of the output and each gradient, relative, and in units of the type's precision."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]
    seed = torch.randn_like(inputs[0])

    def run(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves).view_as(seed)
        return output, *torch.autograd.grad(output, leaves, seed.to(dtype))

    pairs = zip(run(kernel, dtype), run(formula, torch.float64), strict=True)
    errors = torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs])
    return errors.max().item() / torch.finfo(dtype).eps


def norm_error(width, dtype):
    from mcompat.patches.backend.impl.norm_kernels import RMSNorm

    def kernel(hidden, weight):
        return RMSNorm.apply(hidden, weight, EPS, False)

    def formula(hidden, weight):
        return rms_norm(hidden, (width,), weight, EPS)

    return worst_error(kernel, formula, [(ROWS, width), (width,)], dtype)


def rope_error(width, dtype, groups=3, queries=2):
    from mcompat.patches.attention.impl.fused_rope_kernels import SplitNormRotate

    cos, sin = torch.randn(2, ROWS, width, device="cuda")

    def kernel(mixed, *weights):
        parts = SplitNormRotate.apply(mixed, *weights, EPS, cos, sin, groups, queries)
        return torch.cat([part.view(ROWS, groups, -1, width) for part in parts], 2)

    def rotated(heads, weight):
        heads = rms_norm(heads, (width,), weight, EPS)
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None, None] + torch.cat([-second, first], -1) * sin[:, None, None]

    def formula(mixed, q_weight, k_weight):
        query, key, value = mixed.view(ROWS, groups, -1, width).split([queries, 1, 1], 2)
        return torch.cat([rotated(query, q_weight), rotated(key, k_weight), value], 2)

    return worst_error(kernel, formula, [(ROWS, 1, groups * (queries + 2) * width), (width,), (width,)], dtype)


@each_type
@pytest.mark.parametrize("width", [896, 4096, 7168, 16384])
def test_the_rms_norm(width, dtype):
    assert torch_on_gpu(norm_error, width, dtype) < (8 if dtype == torch.float32 else 1)


@each_type
@pytest.mark.parametrize("width", [80, 128, 256])
def test_the_split_norm_and_rope(width, dtype):
    assert torch_on_gpu(rope_error, width, dtype) < (8 if dtype == torch.float32 else 1)
