"""What a save takes of GPU memory, and what a load reads, in Megatron's formats. Needs megatron-core 0.16 or later.

    torchrun --nproc-per-node 2 benchmarks/checkpoint_cost.py [--hidden 2048] [--layers 4] [--folder SHARED_SCRATCH]

The model is a bf16 GPT with one gradient bucket. With MCOMPAT_DEVICE=cpu only the reads are measured.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

import mcompat.auto  # noqa: F401

DEFAULT, BUCKETS, GATHERED = "fully_sharded_model_space", "dp_reshardable", "dp_zero_gather_scatter"
ON_GPU = os.environ.get("MCOMPAT_DEVICE") != "cpu"


def build(hidden: int, layers: int) -> tuple[Any, Any]:
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    shape = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": 8, "gated_linear_unit": True}
    config = TransformerConfig(**shape, **precision, add_bias_linear=False)
    model = GPTModel(config, get_gpt_layer_local_spec(), 8192, 64, position_embedding_type="rope").cuda().bfloat16()
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, use_distributed_optimizer=True, **precision), [ddp])
    optimizer.step()
    return model, optimizer


def over_ranks(value: float, operation: Any) -> float:
    total = torch.tensor(value, dtype=torch.float64).cuda()
    torch.distributed.all_reduce(total, operation)
    return float(total)


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(model: Any, optimizer: Any, root: Path) -> list[str]:
    from megatron.core import dist_checkpointing

    def state(form: str, **options: bool) -> dict[str, Any]:
        weights, metadata = model.sharded_state_dict(), {"distrib_optim_sharding_type": form}
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, metadata=metadata, **options)}

    def peak_of_saving(form: str) -> float:
        (root / form).mkdir(exist_ok=True)
        torch.cuda.reset_peak_memory_stats()
        dist_checkpointing.save(state(form), str(root / form))
        return over_ranks(torch.cuda.max_memory_allocated(), torch.distributed.ReduceOp.MAX)

    def share_read(saved: str, asked: str) -> float:
        request, before = state(asked, is_loading=True)["optimizer"], bytes_read()
        dist_checkpointing.load({"optimizer": request}, str(root / saved))
        return over_ranks(bytes_read() - before, torch.distributed.ReduceOp.SUM) / (12 * parameters)

    parameters = sum(parameter.numel() for parameter in model.parameters())
    peaks = {form: peak_of_saving(form) for form in (BUCKETS, DEFAULT, GATHERED)}
    lines = [f"{parameters / 1e6:.0f} million parameters on {torch.distributed.get_world_size()} ranks"]
    if ON_GPU:
        lines.append(f"peak GPU memory of the default save, against {BUCKETS}: {peaks[DEFAULT] / peaks[BUCKETS]:.3f}")
    for saved, asked in ((DEFAULT, BUCKETS), (BUCKETS, DEFAULT), (GATHERED, BUCKETS)):
        lines.append(f"read by all ranks, against the state's size, {saved} as {asked}: {share_read(saved, asked):.3f}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--folder")
    args = parser.parse_args()
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo")
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        folders = [own]
        torch.distributed.broadcast_object_list(folders)
        lines = measure(*build(args.hidden, args.layers), Path(folders[0]))
    if torch.distributed.get_rank() == 0:
        print(*lines, sep="\n")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
