"""Try the documented Ray recipes on a local cluster, and print what the actors saw."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

# The second keeps Ray on loopback; otherwise it finds its address by opening a socket towards a public DNS server.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray
from ray._private.node import Node

import mcompat.auto

# Even with the dashboard and usage statistics off, Ray starts this server, which queries cloud metadata addresses.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *args, **kwargs: None

RECIPE = {"env_vars": {"MCOMPAT_AUTO": "1"}}
HOOK_RECIPE = {"worker_process_setup_hook": "mcompat.apply"}


@contextlib.contextmanager
def cluster(runtime_env):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        resources = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 80 * 2**20}
        local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": folder}
        ray.init(runtime_env=runtime_env, log_to_driver=False, **resources, **local)
        try:
            yield
        finally:
            ray.shutdown()


@ray.remote(num_cpus=0)
class Worker:
    def at_start(self):
        on = any(status.state == "pending" for status in mcompat.status())
        return {"patches_on": on, "torch_imported": "torch" in sys.modules}

    def train(self, rank, ranks, store, tests):
        import torch

        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        sys.path.append(tests)
        from tests.support import models, training

        models.initialize()
        ddp, optimizer = training.wrap(models.gpt())
        mcompat.check_ranks()
        losses = [training.step(ddp, optimizer, seed) for seed in range(2)]
        table = ddp.module.rotary_pos_emb(4, packed_seq_params=None)
        return {"losses": losses, "positions": table[:, 0, 0, 0].tolist(), "mcompat": mcompat.__file__}


def join(address):
    """A later driver, under `mcompat run`, of a cluster that was started without any setting."""
    report = {}
    for name, job, actor in [("driver only", None, {}), ("job", RECIPE, {}), ("actor", None, RECIPE)]:
        with ray.init(address, runtime_env=job, _node_ip_address="127.0.0.1", log_to_driver=False):
            # Frameworks give their actors variables of their own, which Ray adds to the job's.
            worker = Worker.options(runtime_env={"env_vars": {"RANK": "0", **actor.get("env_vars", {})}}).remote()
            report[name] = ray.get(worker.at_start.remote())["patches_on"]
    print(json.dumps(report))


def main(store, tests):
    report = {}
    with cluster({"env_vars": {**RECIPE["env_vars"], "MCOMPAT_DEVICE": "cpu"}}):
        workers = [Worker.remote() for _ in range(2)]
        report["recipe"] = ray.get([worker.at_start.remote() for worker in workers])
        report["steps"] = ray.get([worker.train.remote(rank, 2, store, tests) for rank, worker in enumerate(workers)])
    for name, runtime_env in {"hook": HOOK_RECIPE, "driver only": None}.items():
        with cluster(runtime_env):
            worker = Worker.remote()
            report[name] = ray.get(worker.at_start.remote())
            if runtime_env is None:
                address = ray.get_runtime_context().gcs_address
                driver = [sys.executable, "-m", "mcompat", "run", "--", sys.executable, __file__, address]
                report["running"] = json.loads(subprocess.check_output(driver).splitlines()[-1])
    print(json.dumps(report))


if __name__ == "__main__":
    (join if len(sys.argv) == 2 else main)(*sys.argv[1:])
