"""AdamW that keeps its state as TransformerEngine's does, which cannot run on a CPU.

With it in that one's place, Megatron takes the paths that it takes on a GPU. The fixtures, which the real one wrote,
show that the two agree.
"""

import contextlib
import operator
import sys
import types
from unittest import mock

import torch


class GroupStepAdam(torch.optim.Optimizer):
    """Counts steps in the groups that have parameters. With `master_weights` it is the precision-aware optimizer."""

    def __init__(
        self,
        params,
        lr,
        betas,
        eps,
        weight_decay,
        master_weights=False,
        store_param_remainders=False,
        master_weight_dtype=None,
        exp_avg_dtype=None,
        exp_avg_sq_dtype=None,
        use_decoupled_grad=False,
        **options,
    ):
        super().__init__(params, dict(lr=lr, bias_correction=True, betas=betas, eps=eps, weight_decay=weight_decay))  # noqa: C408
        self.master_weights, self.store_param_remainders = master_weights, master_weights and store_param_remainders

    def initialize_state(self, parameter, store_param_remainders):
        state = self.state[parameter] = {name: torch.zeros(parameter.shape) for name in ("exp_avg", "exp_avg_sq")}
        if store_param_remainders:
            state["master_param"] = torch.zeros(parameter.shape, dtype=torch.int16)
        elif self.master_weights:
            state["master_param"] = parameter.detach().float().clone()

    def get_unscaled_state(self, parameter, name):
        return self.state[parameter][name]

    def _keeps_remainders(self, parameter):
        return self.store_param_remainders and parameter.dtype == torch.bfloat16

    def set_scaled_state(self, parameter, name, value):
        is_remainder = name == "master_param" and self._keeps_remainders(parameter)
        assert value.dtype == (torch.int16 if is_remainder else torch.float32)
        self.state[parameter][name] = value.clone()

    def load_state_dict(self, saved):
        super().load_state_dict({**saved, "state": {}})  # torch would cast the state to its parameter's type
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in saved["state"].items():
            for name, value in state.items():
                self.set_scaled_state(parameters[index], name, value)

    @torch.no_grad()
    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = operator.index(group.get("step", 0)) + 1  # the kernel takes nothing but an int
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.initialize_state(parameter, self._keeps_remainders(parameter))
                self._update(group, parameter, self.state[parameter])

    def _update(self, group, parameter, state):
        main = parameter if parameter.dtype == torch.float32 else state["master_param"]
        if self._keeps_remainders(parameter):
            main = (parameter.float().view(torch.int32) + main).view(torch.float32)
        grad = (parameter.decoupled_grad if self.master_weights else parameter.grad).float()
        (first, second), step = group["betas"], group["step"]
        state["exp_avg"].lerp_(grad, 1 - first)
        state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
        scale = (state["exp_avg_sq"].sqrt() / (1 - second**step) ** 0.5).add_(group["eps"])
        main.mul_(1 - group["lr"] * group["weight_decay"])
        main.addcdiv_(state["exp_avg"], scale, value=-group["lr"] / (1 - first**step))
        if self._keeps_remainders(parameter):
            bits = main.view(torch.int32)
            state["master_param"].copy_(bits.to(torch.int16))
            main = (bits - state["master_param"]).view(torch.float32)
        parameter.copy_(main)


@contextlib.contextmanager
def in_place_of_the_real_one():
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer, optimizer_config

    def recent(*version):
        return True

    # `OptimizerConfig` imports the class, to see whether it is precision-aware.
    package = "transformer_engine.pytorch.optimizers"
    sys.modules[package] = types.SimpleNamespace(FusedAdam=GroupStepAdam)
    with (
        contextlib.ExitStack() as stack,
        mock.patch.dict(vars(optimizer_config), is_te_min_version=recent),
        mock.patch.dict(vars(optimizer), Adam=GroupStepAdam, USING_PYTORCH_OPTIMIZER=False, is_te_min_version=recent),
        mock.patch.dict(vars(distrib_optimizer), Adam=GroupStepAdam, HAVE_APEX_OR_TE=True, USING_APEX_OPTIMIZER=True),
    ):
        stack.callback(sys.modules.pop, package)
        yield
