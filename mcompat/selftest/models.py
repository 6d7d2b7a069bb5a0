"""Build the selftest's tiny models, and wrap them for training."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from mcompat.selftest import layers
from mcompat.selftest.layout import Layout
from mcompat.selftest.weights import seed_weights

VOCABULARY = 8
PROMPT = 4
LENGTH = 12


class Trainer(NamedTuple):
    model: Any  # inside DDP
    optimizer: Any


def initialize(layout: Layout) -> None:
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(layout.tp, layout.pp, context_parallel_size=layout.cp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def make_config(**fields: Any) -> Any:
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    tensor_parallel_size = parallel_state.get_tensor_model_parallel_world_size()
    defaults = {
        "num_layers": 2,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "calculate_per_token_loss": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": tensor_parallel_size,
        "sequence_parallel": tensor_parallel_size > 1,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
    }
    return TransformerConfig(**{**defaults, **fields})


def make_model(config: Any = None, spec: Any = None, **arguments: Any) -> Any:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    config = config or make_config()
    model = GPTModel(
        config,
        spec or layers.spec(config),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
        position_embedding_type="mrope" if getattr(config, "mrope_section", None) else "rope",
        **arguments,
    )
    if spec is None:
        layers.round_attention(model)
    return seed_weights(model.cuda().to(config.params_dtype))


def make_trainer(model: Any, distributed_optimizer: bool = False, **fields: Any) -> Trainer:
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=distributed_optimizer)
    ddp = DistributedDataParallel(config=model.config, ddp_config=ddp_config, module=model)
    model.config.finalize_model_grads_func = finalize_model_grads
    # With the usual epsilon, Adam blows a rounding error in a near-zero gradient up to a whole step.
    config = OptimizerConfig(lr=5e-3, adam_eps=1e-3, use_distributed_optimizer=distributed_optimizer, **fields)
    return Trainer(ddp, get_megatron_optimizer(config, [ddp]))


def random_tokens(rows: int, length: int = LENGTH, seed: int = 0) -> torch.Tensor:
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed)).cuda()
