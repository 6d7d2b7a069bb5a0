"""Runs first in every process of verl's job: it keeps Ray on this machine, and verl off CUDA's own interfaces."""

import gc

from wrapt import when_imported

gc.set_threshold(100_000)  # the job's time goes into imports, and much of theirs into collections


@when_imported("ray._private.node")
def without_dashboard(module):
    """Its server queries cloud metadata addresses even when the dashboard and the usage statistics are off."""
    assert callable(module.Node.start_api_server)
    module.Node.start_api_server = lambda *args, **kwargs: None


@when_imported("ray._private.accelerators.tpu")
def without_tpu_metadata(module):
    assert callable(module._get_tpu_metadata)
    module._get_tpu_metadata = lambda *args, **kwargs: None


@when_imported("verl.utils.device")
def without_cuda_memory(module):
    module.is_cuda_available = True
    module.is_support_ipc = lambda: False  # verl then sends the weights through shared memory
    module.set_expandable_segments = lambda *args: None


@when_imported("ray.dashboard.utils")
def without_agent_modules(module):
    """The job needs none, and on a busy machine looking for them takes longer than the node waits for its agent."""
    module.get_all_modules = lambda kind: []
