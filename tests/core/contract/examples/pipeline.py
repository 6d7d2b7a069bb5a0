import torch

from tests.support import models
from tests.support.examples import example


@example("pp-rank vp-stage")
def offset_of_another_chunk():
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    config = models.config(num_layers=8, pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)
    return get_transformer_layer_offset, (config,), {"vp_stage": 1, "pp_rank": 1}


@example("vp-stage", core=">=0.13")
def offset_of_the_prediction_layers():
    from megatron.core.transformer.multi_token_prediction import get_mtp_layer_offset

    return get_mtp_layer_offset(models.config(), vp_stage=0)


@example("roll-tensor")
def filled_roll():
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    return roll_tensor, (torch.arange(4)[None],), {"fill_value": 9}


@example("cp-batch-arguments")
def old_form():
    from megatron.core.utils import get_batch_on_this_cp_rank

    return lambda batch: get_batch_on_this_cp_rank(batch)["tokens"], ({"tokens": torch.arange(4)[None]},), {}
