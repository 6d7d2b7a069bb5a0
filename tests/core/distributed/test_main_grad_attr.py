"""The FSDP flag of `_get_main_grad_attr`."""

import importlib
import inspect

import pytest
import torch

from tests.support.examples import example
from tests.support.processes import patched, stock


@example("main-grad-attr-flag")
def gradient_attribute():
    find = importlib.import_module("megatron.core.distributed.finalize_model_grads")._get_main_grad_attr
    plain, buffered = torch.ones(1), torch.ones(1)
    buffered.main_grad = torch.ones(1)
    return find(plain, False), find(buffered, use_custom_fsdp=False), len(inspect.signature(find).parameters)


@pytest.mark.core(">=0.15")
def test_the_fsdp_flag_of_the_gradient_attribute():
    with pytest.raises(TypeError, match="1 positional"):
        stock(gradient_attribute)
    assert patched(gradient_attribute) == ("grad", "main_grad", 1)
