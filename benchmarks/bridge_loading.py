"""Time and memory of a bridge's load and export, patched over unpatched: `python benchmarks/bridge_loading.py`.

Needs Linux, one bridge and a Llama checkpoint. One model on the CPU is loaded and exported again and again, with the
bridge's patches on and off in turn. Each variant is judged by its best round, and time is CPU time.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import mcompat
from mcompat.versions import installed

Job = Callable[[], object]
Jobs = dict[str, tuple[Job, Job]]  # patched and unpatched


def send(stream: Iterable[Any]) -> None:
    """As an engine would, copy each tensor once and let it go."""
    for _, weight in stream:
        weight.detach().clone()


def with_mbridge(name: str) -> tuple[torch.nn.Module, Jobs]:
    from mbridge import AutoBridge
    from transformers.utils.hub import cached_file

    if not Path(name).is_dir():
        cached_file(name, "config.json")
        name = str(Path(cached_file(name, "model.safetensors")).parent)  # mbridge downloads no weights
    bridge, by_hand = (AutoBridge.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    chunks = bridge.get_model(bf16=False)
    # Unpatched, the user has to add the local layers' norms to the tables.
    layer = "model.layers.{layer_number}"
    by_hand._OTHER_MAPPING = {"input_layernorm": [f"{layer}.input_layernorm.weight"]}
    by_hand._MLP_MAPPING = {**by_hand._MLP_MAPPING, "pre_mlp_layernorm": [f"{layer}.post_attention_layernorm.weight"]}
    return chunks[0], {
        "load": (lambda: bridge.load_weights(chunks, name), lambda: by_hand.load_weights(chunks, name)),
        "export": (lambda: send(bridge.export_weights(chunks)), lambda: send(by_hand.export_weights(chunks))),
    }


def with_megatron_bridge(name: str) -> tuple[torch.nn.Module, Jobs]:
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(name)
    provider = bridge.to_megatron_provider(load_weights=False)
    provider.params_dtype, provider.bf16, provider.perform_initialization = torch.float32, False, False
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False)

    def load() -> object:
        return bridge._model_bridge.load_weights_hf_to_megatron(bridge.hf_pretrained, chunks)

    def export() -> None:
        send(bridge.export_hf_weights(chunks, show_progress=False))

    return chunks[0], {"load": (load, load), "export": (export, export)}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(job: Job) -> tuple[float, float]:
    """Seconds, and how far the resident memory rose at its peak."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, began = megabytes("VmRSS"), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    return time.process_time() - began, megabytes("VmHWM") - resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    os.environ["MCOMPAT_DEVICE"] = "cpu"
    bridge = "mbridge" if installed("mbridge") else "megatron-bridge"
    patches = [status.id for status in mcompat.apply() if status.id.startswith(bridge) and status.state != "skipped"]
    from megatron.core import parallel_state, tensor_parallel

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model, jobs = (with_mbridge if bridge == "mbridge" else with_megatron_bridge)(args.model)

    sizes = [parameter.nbytes / 1e6 for parameter in model.parameters()]
    print(f"{bridge} {installed(bridge).version}, {sum(sizes):.0f} MB of weights, the largest of {max(sizes):.0f} MB")
    for name, (patched, unpatched) in jobs.items():
        on, off = [], []
        for _ in range(args.rounds):
            mcompat.apply(only=patches)
            on.append(measure(patched))
            mcompat.apply(skip=patches)
            off.append(measure(unpatched))
        (seconds, peak), (base_seconds, base_peak) = (map(min, zip(*rounds, strict=True)) for rounds in (on, off))
        print(f"{name:<7} time         {seconds / base_seconds:.3f}  ({seconds:.3f} s over {base_seconds:.3f} s)")
        print(f"{name:<7} peak memory  {peak - base_peak:+.0f} MB  ({peak:.0f} MB against {base_peak:.0f} MB)")


if __name__ == "__main__":
    main()
