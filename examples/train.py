"""Train a tiny GPT for four steps and save it after the second, or resume from that save: `train.py FOLDER`.

It is written for megatron-core 0.12 and knows nothing of mcompat. docs/walkthroughs.md runs it on other releases.
"""

import sys
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig


def main(folder):
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, hidden_dropout=0, attention_dropout=0
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=64, max_sequence_length=16).cuda()
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-2), [ddp], no_weight_decay_cond=lambda name, _: "bias" in name
    )

    def state(**options):
        weights = model.sharded_state_dict()
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, **options)}

    first = 1
    if folder.exists():
        saved = dist_checkpointing.load(state(is_loading=True), str(folder))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"] + 1

    tokens = torch.arange(16, device="cuda")[None]
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool, device="cuda").triu(1)
    for step in range(first, 5):
        ddp.zero_grad_buffer()
        loss = ddp(tokens, tokens, mask, labels=tokens + 1).mean()
        loss.backward()
        finalize_model_grads([ddp])
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
        if step == 2:
            folder.mkdir()
            dist_checkpointing.save({**state(), "step": step}, str(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
