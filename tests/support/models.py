"""A tiny GPT whose weights depend on their names alone, so every release and parallel layout gets the same model."""

import os
import sys

import torch

from mcompat.selftest.weights import seed_weights
from tests.support.processes import LAYERS

VOCABULARY, LENGTH = 32, 8


def initialize(**layout):
    """Start Megatron's process groups and seed its generators. Takes `initialize_model_parallel`'s keywords."""
    from megatron.core import parallel_state, tensor_parallel

    if layout or not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**layout)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def forget_logged_losses():
    """Megatron sizes its trackers for the first model of a process."""
    for name, module in list(sys.modules.items()):
        if name.endswith("moe.moe_logging"):
            module.destroy_moe_metrics_tracker()
        elif name.endswith("transformer.multi_token_prediction"):
            getattr(module.MTPLossLoggingHelper, "tracker", {}).clear()
        elif name in ("megatron.core.parallel_state", "megatron.core.transformer.moe.moe_utils"):
            vars(module).get("_MOE_LAYER_WISE_LOGGING_TRACKER", {}).clear()


def config(cls=None, **fields):
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    defaults = {
        "num_layers": 2,
        "hidden_size": 16,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "add_bias_linear": False,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
    }
    return (cls or TransformerConfig)(**{**defaults, **fields})


def uses_te_spec():
    return os.environ.get(LAYERS) == "te"


def layer_spec(**options):
    """The local spec or, in a test that takes `each_spec`, TransformerEngine's in its turn."""
    from megatron.core.models.gpt import gpt_layer_specs as specs

    make = specs.get_gpt_layer_with_transformer_engine_spec if uses_te_spec() else specs.get_gpt_layer_local_spec
    return make(**options)


def gpt(model_config=None, spec=None, **arguments):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    model_config = model_config or config()
    defaults = {
        "vocab_size": VOCABULARY,
        "max_sequence_length": 64,
        "position_embedding_type": "rope",
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=True),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=True),
    }
    spec = spec or layer_spec(num_experts=model_config.num_moe_experts)
    return seed_weights(GPTModel(model_config, spec, **{**defaults, **arguments}))


def batch(size=2, length=LENGTH, seed=0):
    """`input_ids`, `position_ids` and a causal `attention_mask`."""
    tokens = torch.randint(VOCABULARY, (size, length), generator=torch.Generator().manual_seed(seed))
    return {
        "input_ids": tokens,
        "position_ids": torch.arange(length).expand(size, length),
        "attention_mask": torch.ones(1, 1, length, length, dtype=torch.bool).triu(1),
    }
