"""verl's `main_ppo` from its own command: Ray, a Megatron actor and critic, packed batches and a vLLM server."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import transformers
from safetensors.torch import load_file

from tests.bridges.test_example import save_policy

SITE = Path(__file__).with_name("verl_site")
ENV = {
    "PYTHONPATH": os.pathsep.join([str(SITE), os.environ.get("PYTHONPATH", "")]),
    "VLLM_CACHE_ROOT": str(Path.home() / ".cache" / "vllm"),  # the job gets another home, for Ray's files
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray finds its address by way of a public one
    "RAY_raylet_start_wait_time_s": "90",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_niceness": "0",  # at Ray's 15 they starve beside other test sessions
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
}
REWARD = "def compute_score(solution_str, **rest):\n    return solution_str.count('e') / 8\n"


def options(folder, model, steps, ray_folder):
    ray = {"num_gpus": 1, "include_dashboard": False, "object_store_memory": 200_000_000, "_temp_dir": ray_folder}
    vllm = {"kv_cache_memory_bytes": 64 << 20, "block_size": 32, "distributed_executor_backend": "uni"}
    learner = {"megatron.use_mbridge": True, "ppo_micro_batch_size_per_gpu": 2}
    sections = {
        "hydra": {"run.dir": folder / "hydra"},
        "ray_kwargs.ray_init": {"num_cpus": 16},
        "+ray_kwargs.ray_init": {**ray, "address": "local", "_node_ip_address": "127.0.0.1"},
        # The only way in which the patches reach the workers here, as on a cluster that is already running.
        "+ray_kwargs.ray_init.runtime_env.env_vars": {"MCOMPAT_AUTO": '"1"', "MCOMPAT_DEVICE": "cpu"},
        "data": {
            **dict.fromkeys(["train_files", "val_files"], folder / "prompts.parquet"),
            "train_batch_size": 4,
            "max_prompt_length": 48,
            "max_response_length": 8,
            "dataloader_num_workers": 0,
        },
        "actor_rollout_ref": {"model.path": model},
        "actor_rollout_ref.actor": {**learner, "ppo_mini_batch_size": 4, "optim.lr": 1e-2, "use_torch_compile": False},
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "tensor_model_parallel_size": 1,
            "log_prob_micro_batch_size_per_gpu": 2,
            "calculate_log_probs": True,
            "enforce_eager": True,
            "free_cache_engine": False,
            "max_num_seqs": 8,
            "max_model_len": 64,
            "max_num_batched_tokens": 256,
            "agent.num_workers": 1,
            # One bucket: verl refills it before vLLM has read it, which is safe only where `.to(device)` copies.
            "checkpoint_engine.update_weights_bucket_megabytes": 8,
        },
        "+actor_rollout_ref.rollout": {"enable_sleep_mode": False},
        "+actor_rollout_ref.rollout.engine_kwargs.vllm": vllm,
        "critic": {**learner, "model.path": model},
        "reward": {"num_workers": 1, "custom_reward_function.path": folder / "reward.py"},
        "trainer": {
            "n_gpus_per_node": 1,
            "logger": "[console]",
            "val_before_train": False,
            "total_training_steps": steps,
            "save_freq": 3,
            "default_local_dir": folder / "saved",
        },
    }
    return [f"{section}.{key}={value}" for section, fields in sections.items() for key, value in fields.items()]


def make_model(folder):
    path = save_policy(folder, "qwen3", tied=False, head_dim=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, pad_token="<stop>")
    tokenizer.chat_template = "o2 {% for message in messages %}{{ message.content }} {% endfor %}o2"
    tokenizer.save_pretrained(path)


def main_ppo(folder, steps):
    """Each step's metrics."""
    texts = [" ".join(f"e{3 * ((row + index) % 40)}" for index in range(3 + 3 * row)) for row in range(12)]
    shared = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [{**shared, "prompt": [{"role": "user", "content": text}]} for text in texts]
    pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")
    (folder / "reward.py").write_text(REWARD)
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "--config-name=ppo_megatron_trainer"]
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as short,  # it holds Unix sockets
        open(folder / "log", "w") as log,
    ):
        command += options(folder, folder / "model", steps, short)
        env = {**os.environ, **ENV, "HOME": str(folder), "CPU_DEVICE_UUID": Path(short).name}
        done = subprocess.run(command, env=env, cwd=folder, stdout=log, stderr=log, timeout=1800)
    output = (folder / "log").read_text()
    assert done.returncode == 0, output[-8000:]
    lines = re.findall(r"step:\d+ - .*", output)
    return [{k: float(v) for k, v in re.findall(r"([\w/]+):(?:np\.\w+\()?([-+\d.e]+|nan|inf)", line)} for line in lines]


def test_three_steps_and_a_save(tmp_path):
    make_model(tmp_path / "model")
    steps = main_ppo(tmp_path, 3)
    correlations = [step["training/rollout_actor_probs_pearson_corr"] for step in steps]
    print("correlations", correlations, "gradient norms", [step["actor/grad_norm"] for step in steps])
    assert len(steps) == 3
    assert all(correlation > 0.999 for correlation in correlations)
    assert all(0 < step[f"{role}/grad_norm"] < 200 for step in steps for role in ("actor", "critic"))

    saved = tmp_path / "saved" / "global_step_3"
    assert all((saved / role / "dist_ckpt" / ".metadata").exists() for role in ("actor", "critic"))
    first = load_file(tmp_path / "model" / "model.safetensors")
    last = transformers.AutoModelForCausalLM.from_pretrained(saved / "actor" / "huggingface").state_dict()
    changes = [(last[name].float() - weight).abs().max() for name, weight in first.items()]
    assert 0.005 < min(changes) <= max(changes) < 0.05  # Adam moves a weight by about the rate at each step
