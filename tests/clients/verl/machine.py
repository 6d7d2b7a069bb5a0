"""Start verl's workers without Ray. No verl code is replaced."""

import os

import pytest

import mcompat
from tests.clients import absent, installed
from tests.support import processes

_PRELOAD = ("datasets", "hydra", "pandas", "peft", "ray", "tensordict", "torchdata.stateful_dataloader")

# The FSDP workers and the legacy Llama, which verl imports on the way to classes that its Megatron workers use.
_GPU_ONLY = ("verl.workers.actor.dp_actor", "verl.workers.critic.dp_critic", "verl.models.llama.megatron")

# The tests copy experts one by one, and the overlap needs a second CUDA stream.
UNFUSED = {"moe_grouped_gemm": False, "moe_shared_expert_overlap": False}


def each_verl(*among):
    """Run a test on the installed releases, or on those of them that are named."""
    chosen = [version for version in installed.releases("verl") if not among or version in among]
    return pytest.mark.parametrize("version", chosen) if chosen else lambda test: None


def start(version, folder):
    """Import one release of verl. Its workers will meet through a file in `folder`."""
    if "MCOMPAT_ENABLE" in os.environ:  # set after this child was forked
        mcompat.apply()
    installed.use("verl", version)
    absent.pretend("flash_attn", "apex", to=_GPU_ONLY)
    store = f"file://{folder}/store?rank={os.environ['RANK']}&world_size={os.environ['WORLD_SIZE']}"
    os.environ.update(DIST_INIT_METHOD=store, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHDYNAMO_DISABLE="1")
    import verl

    assert verl.__version__.startswith(version), verl.__file__


def run(function, version, *args, on=processes.patched, distributed=False, **kwargs):
    """Call `function(version, ...)` on ranks whose process group is left to verl."""
    return on(function, version, *args, distributed=distributed, preload=_PRELOAD, **kwargs)
