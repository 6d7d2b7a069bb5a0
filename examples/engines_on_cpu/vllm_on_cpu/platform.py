import os

import torch
from vllm.platforms.cpu import CpuPlatform
from wrapt import when_imported

from vllm_on_cpu.operators import OPERATORS


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        for name, operator in OPERATORS.items():
            setattr(torch.ops._C, name, operator)

    @classmethod
    def get_device_uuid(cls, device_id=0):
        """verl names a socket in /tmp after it, so jobs that run side by side each need their own."""
        return os.environ.get("CPU_DEVICE_UUID", "cpu")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The base class would move the model into a further process, and pick compiled norms and activations."""
        parallel = vllm_config.parallel_config
        chosen = parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = chosen
        vllm_config.compilation_config.custom_ops = ["none"]


@when_imported("vllm.model_executor.layers.fused_moe.cpu_fused_moe")
def activate_without_a_config(module):
    """vLLM builds a layer at each call, which needs a config that is not set while the model runs."""
    module._CPU_MOE_ACT_FN[module.MoEActivation.SILU] = module.SiluAndMul.forward_native


@when_imported("vllm.v1.worker.cpu_worker")
def name_the_device(module):
    """The worker leaves it None, and verl reads it."""
    module.CPUWorker.device = property(lambda worker: torch.device("cpu"), lambda worker, value: None)
