"""The optimizer that keeps its state on the CPU."""

import copy

import pytest
import torch

from tests.support.examples import example
from tests.support.processes import patched, stock


@example("offload-fp32-parameters", True)
def offloaded_steps(interrupt):
    """A bf16 and an fp32 parameter after two steps; with `interrupt`, the second is taken by a new optimizer."""
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    def start():
        params = [torch.nn.Parameter(torch.ones(2, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
        classes = {"cpu_optimizer_cls": torch.optim.AdamW, "gpu_optimizer_cls": torch.optim.AdamW}
        optimizer = HybridDeviceOptimizer(params, **classes, param_update_in_fp32=True, lr=0.1)
        return [optimizer.param_to_inner_param[param] for param in params], optimizer

    def step(optimizer):
        for inner in optimizer.param_to_inner_param.values():
            inner.grad = inner.detach().square()
        for part in optimizer.sub_optimizers:
            part._optimizer_step_post_hooks.clear()  # they copy back to a GPU, and nothing here came from one
            part.step()
        optimizer._sync_sub_optimizers_state_to_hdo()

    _, optimizer = start()
    step(optimizer)
    if interrupt:
        state, (_, optimizer) = copy.deepcopy(optimizer.state_dict()), start()
        optimizer.load_state_dict(state)
    step(optimizer)
    return [inner.tolist() for inner in optimizer.param_to_inner_param.values()]


@pytest.mark.core(">=0.12")
def test_the_offloading_optimizer_resumes_fp32_parameters():
    assert patched(offloaded_steps, interrupt=True) == stock(offloaded_steps, interrupt=False)


@pytest.mark.core(">=0.12,<0.20")
def test_stock_cannot_load_them():
    with pytest.raises(KeyError):
        stock(offloaded_steps, interrupt=True)


@pytest.mark.core(">=0.20,<0.21")
def test_stock_leaves_them_stale():
    assert stock(offloaded_steps, interrupt=True)[1] != stock(offloaded_steps, interrupt=False)[1]
