import pytest
import torch

from tests.support import models
from tests.support.processes import patched, stock


def gradient_and_next_draw(recompute):
    from megatron.core.tensor_parallel import random

    def drop(values):
        with random.get_cuda_rng_tracker().fork():
            values = torch.nn.functional.dropout(values)
        return torch.nn.functional.dropout(values)

    def backward(ctx, gradient):
        assert callable(random.gather_split_1d_tensor) and callable(random.safely_set_viewless_tensor_data)
        [values] = random.detach_variable(ctx.saved_tensors)
        with random._fork_rng(), torch.enable_grad():
            random._set_all_rng_states(*ctx.rng_states)
            return None, None, *torch.autograd.grad(ctx.run_function(values), values, gradient)

    models.initialize()
    random.CheckpointFunction.backward = staticmethod(backward)
    values = torch.ones(64, requires_grad=True)
    output = random.checkpoint(drop, False, values) if recompute else drop(values)
    drop(values)  # the generators move on between the two passes
    output.sum().backward()
    return values.grad, drop(values).detach()


def test_a_replaced_backward_pass_repeats_the_dropout_and_leaves_the_generators_alone():
    expected = stock(gradient_and_next_draw, recompute=False)
    torch.testing.assert_close(patched(gradient_and_next_draw, recompute=True), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("_fork_rng", marks=pytest.mark.core("<0.12")),
        pytest.param("gather_split_1d_tensor", marks=pytest.mark.core(">=0.21")),
    ],
)
def test_symptom(name):
    with pytest.raises(AttributeError, match=name):
        stock(gradient_and_next_draw, recompute=True)
