"""Start a small vLLM or SGLang that stays on this machine. Without a GPU they get what is in engines_on_cpu/."""

import os
import sys
from pathlib import Path

import torch

ON_CPU = Path(__file__).with_name("engines_on_cpu")

# Left alone, both find their address by connecting a socket to a public one, and vLLM reports its use.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
CPU_SETTINGS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}


def prepare():
    """Call this before importing either engine. Returns whether there is a GPU."""
    os.environ.update(LOOPBACK)
    if torch.cuda.is_available():
        return True
    os.environ.update(CPU_SETTINGS)
    if str(ON_CPU) not in sys.path:
        sys.path.insert(0, str(ON_CPU))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ON_CPU), os.environ.get("PYTHONPATH")]))
    return False


def vllm_options(dtype, length):
    prepare()
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 512, "block_size": 32, "kv_cache_memory_bytes": 256 << 20}
    plain = {"enforce_eager": True, "skip_tokenizer_init": True, "gpu_memory_utilization": 0.2}
    return {"dtype": dtype, "max_model_len": length, **sizes, **plain}


def vllm(path, dtype, length, distributed_executor_backend="external_launcher", **options):
    """By default in this process, as one rank of torch.distributed's world: call it on every rank."""
    options = {**vllm_options(dtype, length), **options}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if distributed_executor_backend == "external_launcher" else "1"
    from vllm import LLM

    return LLM(path, distributed_executor_backend=distributed_executor_backend, seed=0, **options)


def sglang_options(dtype, length):
    if prepare():
        device = {"base_gpu_id": torch.cuda.current_device(), "mem_fraction_static": 0.3}
    else:
        device = {"device": "cpu", "attention_backend": "torch_native", "mem_fraction_static": 0.9}
    sizes = {"context_length": length + 8, "max_total_tokens": 4096, "max_running_requests": 32}
    plain = {"disable_overlap_schedule": True, "disable_cuda_graph": True, "skip_tokenizer_init": True}
    plain |= {"grammar_backend": "none", "sleep_on_idle": True}  # otherwise it spins while Megatron trains
    return {"dtype": str(dtype).removeprefix("torch."), "host": "127.0.0.1", **device, **sizes, **plain}


def sglang(path, dtype, length, **options):
    options = {**sglang_options(dtype, length), **options}
    # Under torchrun, its processes would look for their own group in torchrun's store.
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    from sglang import Engine

    return Engine(model_path=path, **options)
