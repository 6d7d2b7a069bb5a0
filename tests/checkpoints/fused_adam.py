"""AdamW that counts steps in its groups, as TransformerEngine's and apex's do, which cannot run on a CPU.

With it in their place, Megatron takes the paths that it takes on a GPU.
"""

import contextlib
from unittest import mock

import torch


class GroupStepAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, betas, eps, weight_decay, **options):
        super().__init__(params, dict(lr=lr, bias_correction=True, betas=betas, eps=eps, weight_decay=weight_decay))  # noqa: C408

    @torch.no_grad()
    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            step = group["step"] = (group.get("step") or 0) + 1
            first, second = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                mean = state.setdefault("exp_avg", torch.zeros_like(parameter))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter))
                mean.lerp_(parameter.grad, 1 - first)
                square.mul_(second).addcmul_(parameter.grad, parameter.grad, value=1 - second)
                scale = (square.sqrt() / (1 - second**step) ** 0.5).add_(group["eps"])
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.addcdiv_(mean, scale, value=-group["lr"] / (1 - first**step))


@contextlib.contextmanager
def in_place_of_apex():
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    with (
        mock.patch.dict(vars(optimizer), Adam=GroupStepAdam, USING_PYTORCH_OPTIMIZER=False),
        mock.patch.dict(vars(distrib_optimizer), Adam=GroupStepAdam, HAVE_APEX_OR_TE=True, USING_APEX_OPTIMIZER=True),
    ):
        yield
