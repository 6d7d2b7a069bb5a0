"""`sync_weights` against a loop by hand: `torchrun --nproc-per-node 1 benchmarks/rollout_sync.py --engine vllm`.

Needs Linux, mbridge and the engine, and runs on the CPU device. Time is the CPU time of this process and of the
engine's. Memory is how far this process's resident size rises above its rise during a bare export. Each variant is
judged by its best round.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from bridge_loading import measure

import mcompat

sys.path.append(str(Path(__file__).parents[1] / "examples"))

Bucket = list[tuple[str, torch.Tensor]]
_MMAP_THRESHOLD = -3  # mallopt's name for it


def buckets(weights: Iterable[tuple[str, torch.Tensor]], limit: int) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for name, weight in weights:
        if bucket and size + weight.nbytes > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, weight.detach()))
        size += weight.nbytes
    yield bucket


def into_vllm(engine: Any, stream: Iterator[Bucket]) -> None:
    for bucket in stream:
        engine.apply_model(lambda model, bucket=bucket: model.load_weights(bucket))
    engine.reset_prefix_cache()


def into_sglang(engine: Any, stream: Iterator[Bucket]) -> None:
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    for bucket in stream:
        flat = FlattenedTensorBucket(bucket)
        message = {"flattened_tensor": flat.get_flattened_tensor(), "metadata": flat.get_metadata()}
        engine.update_weights_from_tensor([MultiprocessingSerializer.serialize(message)], "flattened_bucket", False)
    engine.flush_cache()


def cost(work: Callable[[], object]) -> tuple[float, float, float]:
    """CPU seconds, seconds on the clock, and megabytes."""
    children, elapsed = psutil.Process().children(recursive=True), []

    def clocks() -> tuple[float, float]:
        return sum(sum(child.cpu_times()[:2]) for child in children), time.perf_counter()

    def timed() -> None:
        before = clocks()
        work()
        elapsed.extend(now - then for then, now in zip(before, clocks(), strict=True))

    own, peak = measure(timed)
    return own + elapsed[0], elapsed[1], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bucket", type=int, default=128, help="megabytes")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    os.environ["MCOMPAT_DEVICE"] = "cpu"
    mcompat.apply()
    import local_engines
    from huggingface_hub import snapshot_download
    from mbridge import AutoBridge
    from megatron.core import parallel_state, tensor_parallel

    from mcompat.rollout import check_agreement, sync_weights

    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 17)  # freed tensors leave the resident size at once
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    files = ["*.json", "*.safetensors"]
    path = args.model if os.path.isdir(args.model) else snapshot_download(args.model, allow_patterns=files)
    bridge = AutoBridge.from_pretrained(path, dtype=torch.float32)
    model, limit = bridge.get_model(path, bf16=False), args.bucket * 10**6
    engine = getattr(local_engines, args.engine)(path, torch.float32, 64, load_format="dummy")
    loop = into_vllm if args.engine == "vllm" else into_sglang

    sync_weights(model, bridge, engine, bucket_bytes=limit)
    print(f"{args.engine}: gap {check_agreement(model, engine, [range(100, 140)]):.1e}")
    variants = [
        lambda: sync_weights(model, bridge, engine, bucket_bytes=limit),
        torch.no_grad()(lambda: loop(engine, buckets(bridge.export_weights(model), limit))),
        torch.no_grad()(lambda: sum(1 for _ in bridge.export_weights(model))),
    ]
    rounds = [[cost(variant) for variant in variants] for _ in range(args.rounds)]
    ours, by_hand, export = ([*map(min, zip(*costs, strict=True))] for costs in zip(*rounds, strict=True))
    for column, name in enumerate(["CPU time", "clock time"]):
        print(f"{name:12} {ours[column] / by_hand[column]:.2f}  ({ours[column]:.3f} s over {by_hand[column]:.3f} s)")
    extra = [(peak - export[2]) / args.bucket for *_, peak in (ours, by_hand)]
    print(f"memory       {extra[0]:.2f} buckets ({extra[1]:.2f} by hand), above the export's {export[2]:.0f} MB")


if __name__ == "__main__":
    main()
