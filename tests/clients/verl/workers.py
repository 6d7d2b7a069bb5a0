"""Drive verl's Megatron workers (0.4 to 0.7) as its PPO trainer does, without Ray and without a rollout engine."""

from pathlib import Path
from types import SimpleNamespace

import torch

from tests.clients import ppo, weights
from tests.clients.verl import machine


def _config(model_path, fp32, megatron, transformer):
    """verl's own default configuration, with a user's overrides."""
    import hydra
    import verl
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        config = hydra.compose("ppo_megatron_trainer")
    OmegaConf.set_struct(config, False)
    config._set_flag("allow_objects", True)
    shared = config.actor_rollout_ref
    shared.model.path = config.critic.model.path = model_path
    shared.rollout.log_prob_micro_batch_size_per_gpu = ppo.MICRO_BATCH
    shared.actor.update(ppo.CLIPS["actor"])
    config.critic.update(ppo.CLIPS["critic"])
    if fp32:
        transformer = {"bf16": False, "params_dtype": torch.float32, "pipeline_dtype": torch.float32, **transformer}
    for role in (shared.actor, config.critic):
        # Between stages verl's loader would receive in bf16 what this model sends in fp32.
        role.update(
            load_weight="moe_grouped_gemm" not in transformer and "pipeline_model_parallel_size" not in megatron
        )
        role.update(ppo_mini_batch_size=ppo.BATCH, ppo_micro_batch_size_per_gpu=ppo.MICRO_BATCH)
        role.optim.update(
            lr=ppo.LR, weight_decay=ppo.WEIGHT_DECAY, lr_decay_style="constant", total_training_steps=ppo.STEPS
        )
        role.megatron.update(use_mbridge=False, **megatron)
        role.megatron.override_transformer_config.update(transformer)
    return config


def build(version, model_path, fp32=True, megatron=None, transformer=None):
    """The actor's and the critic's worker, in one process as verl places them."""
    from verl.workers.megatron_workers import ActorRolloutRefWorker, CriticWorker

    config = _config(model_path, fp32, megatron or {}, transformer or {})
    if version == "0.4.1":  # it builds an actor only together with a rollout engine
        actor = ActorRolloutRefWorker(config.actor_rollout_ref, "actor_rollout")
        actor._build_rollout = lambda trust_remote_code: (SimpleNamespace(), None)
    else:
        actor = ActorRolloutRefWorker(config.actor_rollout_ref, "actor")
    workers = {"actor": actor, "critic": CriticWorker(config.critic)}
    for worker in workers.values():
        worker.init_model()
    return workers


def _data(**tensors):
    from verl import DataProto

    batch = {**ppo.rollouts(), **tensors}
    lengths = batch["attention_mask"].sum(1).tolist()
    return DataProto.from_dict(batch, meta_info={"global_token_num": lengths, "temperature": 1.0})


def _predict(worker, role):
    if role == "actor":
        output = worker.compute_log_prob(_data()).batch["old_log_probs"]
    else:
        output = worker.compute_values(_data()).batch["values"]
    return output * ppo.rollouts()["response_mask"]


def take_steps(worker, role, architecture):
    for chunk in getattr(worker, f"{role}_module"):
        if architecture != "Qwen3" or weights.unwrap(chunk).config.pipeline_model_parallel_size > 1:
            weights.load(chunk, ppo.model(architecture, role).state_dict())
        elif role == "critic" and weights.unwrap(chunk).post_process:  # verl has loaded all but the value head
            weights.unwrap(chunk).output_layer.load_state_dict(ppo.model(architecture, role).lm_head.state_dict())
    getattr(worker, f"{role}_optimizer").reload_model_params()
    predictions, norms = [_predict(worker, role)], []
    for _ in range(ppo.STEPS):
        output = getattr(worker, f"update_{role}")(_data(old_log_probs=predictions[0], values=predictions[0]))
        norms += output.meta_info["metrics"][f"{role}/grad_norm"]
        predictions.append(_predict(worker, role))
    return {"predictions": torch.stack(predictions), "gradient_norms": torch.tensor(norms)}


def train(version, folder, model_path, architecture, roles, **options):
    machine.start(version, folder)
    workers = build(version, model_path, **options)
    return {role: take_steps(workers[role], role, architecture) for role in roles}
