"""Run a script as the driver of a one-node Ray cluster that stays on loopback, and print its workers' logs."""

import runpy
import sys
import tempfile
from pathlib import Path

import ray
from ray._private.accelerators import tpu
from ray._private.node import Node

# Both ask cloud metadata addresses, even with the dashboard and usage statistics off.
assert callable(Node.start_api_server) and callable(tpu._get_tpu_metadata)
Node.start_api_server = tpu._get_tpu_metadata = lambda *args, **kwargs: None

with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
    local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": folder}
    ray.init(num_cpus=3, num_gpus=1, object_store_memory=80 * 2**20, log_to_driver=False, **local)
    try:
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        ray.shutdown()
        for log in Path(folder).glob("session_2*/logs/worker-*.err"):
            print(log.read_text())
