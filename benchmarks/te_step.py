"""What the patches cost a training step on TransformerEngine: `python benchmarks/te_step.py`, on a GPU that has it.

One process holds two equal models, one built with the patches and one without. They take turns, and the patches go on
and off between the turns. A turn counts its fastest step; the ratio is the median over the rounds, with quartiles.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import time
import warnings
from collections.abc import Callable

import torch
from overhead import in_turns, report

import mcompat
from mcompat.selftest import layers, models
from mcompat.selftest.layout import Layout

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
SHAPE = {
    "num_layers": 8,
    "hidden_size": 1024,
    "ffn_hidden_size": 3072,
    "num_attention_heads": 16,
    "num_query_groups": 8,
}
EXPERTS = {"num_moe_experts": 8, "moe_ffn_hidden_size": 1536, "moe_grouped_gemm": True, "moe_aux_loss_coeff": 0.01}
EXPERTS |= {"moe_z_loss_coeff": 0.001, "moe_token_dispatcher_type": "alltoall", "calculate_per_token_loss": True}
VOCABULARY, LENGTH = 32_000, 1024


def make_step(sequences: int, experts: bool) -> Callable[[], float]:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func

    models.initialize(Layout())
    fields = {**SHAPE, **BF16, **(EXPERTS if experts else {})}
    config = models.make_config(**fields, apply_rope_fusion=True, bias_activation_fusion=True)
    model = GPTModel(config, layers.spec(config), VOCABULARY, LENGTH, position_embedding_type="rope").cuda().bfloat16()
    ddp, optimizer = models.make_trainer(model, distributed_optimizer=True, **BF16)
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # so that both sides keep the same routes, and do the same work
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (1, sequences * LENGTH), device="cuda")
    bounds = LENGTH * torch.arange(sequences + 1, dtype=torch.int32, device="cuda")
    packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=LENGTH, max_seqlen_kv=LENGTH)
    count = torch.tensor(tokens.numel(), dtype=torch.int, device="cuda")

    def forward(_: object, model: torch.nn.Module) -> tuple[torch.Tensor, Callable[..., object]]:
        losses = model(tokens, None, None, labels=tokens.roll(-1, 1), packed_seq_params=packing)
        return losses, lambda losses: (losses.sum(), count.clone(), {})

    def step() -> float:
        began = time.perf_counter()
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        sizes = {"num_microbatches": 1, "seq_length": tokens.numel(), "micro_batch_size": 1}
        get_forward_backward_func()(forward_step_func=forward, data_iterator=None, model=[ddp], **sizes)
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    return step


def variant(skip: list[str], sequences: int, experts: bool) -> Callable[[], float]:
    mcompat.apply(skip=skip)
    step = make_step(sequences, experts)

    def turn() -> float:
        mcompat.revert()
        mcompat.apply(skip=skip)
        return min(step() for _ in range(6))  # the host only ever adds time

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--sequences", type=int, default=16, help=f"of {LENGTH} tokens, packed into one batch")
    parser.add_argument("--experts", action="store_true", help="with the balancing loss and the z-loss, per token")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    every_patch = [status.id for status in mcompat.apply()]
    if not torch.cuda.is_available() or layers.choose("auto") != "te":
        sys.exit("this benchmark needs a GPU and TransformerEngine")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with_, without = (variant(skip, args.sequences, args.experts) for skip in ([], every_patch))
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ
    gc.freeze()
    print(torch.cuda.get_device_name(), layers.describe())
    report("training step", in_turns(without, with_, args.rounds), 1.01)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
