import torch

from tests.support import models
from tests.support.examples import example


def _forward(**keywords):
    return models.gpt(models.config(num_layers=1)).forward, (), {**models.batch(), **keywords}


@example("forward-unused-keywords")
def every_keyword():
    """The outermost of the wrappers on `GPTModel.forward`, so this call goes through all of them."""
    mask = torch.zeros(2, models.LENGTH, dtype=torch.bool)
    return _forward(loss_mask=mask, padding_mask=mask, inference_context=None, is_spec_decode=None, mtp_input_mask=None)


@example("distributed-optimizer-without-te")
def nothing_to_quantise():
    from megatron.core.fp8_utils import quantize_param_shard

    return quantize_param_shard, ([], [], [], None), {}
