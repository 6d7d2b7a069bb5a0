"""Drive verl's `TrainingWorker` (0.9), which builds and loads its Megatron model through mbridge."""

import functools
import os

import torch

from tests.clients import ppo, weights
from tests.clients.verl import machine


def _worker(role, model_path, fp32, megatron, transformer):
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config as configs
    from verl.workers.engine_workers import TrainingWorker
    from verl.workers.utils import losses

    engine = configs.McoreEngineConfig(
        vanilla_mbridge=True,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=ppo.MICRO_BATCH,
        infer_micro_batch_size_per_gpu=ppo.MICRO_BATCH,
        override_transformer_config=transformer,
        **megatron,
    )
    if fp32:  # the engine handles it, but its config offers only half precision
        vars(engine)["dtype"] = "float32"
    optimizer = configs.McoreOptimizerConfig(
        lr=ppo.LR, weight_decay=ppo.WEIGHT_DECAY, lr_decay_style="constant", total_training_steps=ppo.STEPS
    )
    worker = TrainingWorker(
        configs.TrainingWorkerConfig(
            model_type={"actor": "language_model", "critic": "value_model"}[role],
            model_config=configs.HFModelConfig(path=model_path, use_remove_padding=True),
            engine_config=engine,
            optimizer_config=optimizer,
            checkpoint_config=CheckpointConfig(),
        )
    )
    worker.reset()
    if role == "actor":
        loss, config = losses.ppo_loss, configs.McoreActorConfig(rollout_n=1, use_dynamic_bsz=True, **ppo.CLIPS[role])
    else:
        loss, config = losses.value_loss, configs.McoreCriticConfig(use_dynamic_bsz=True, **ppo.CLIPS[role])
    worker.set_loss_fn(functools.partial(loss, config))
    return worker


def _data(tensors, **settings):
    from verl.utils import tensordict_utils
    from verl.workers.utils.padding import left_right_2_no_padding

    batch = {**ppo.rollouts(), **tensors}
    batch["prompts"] = batch["input_ids"][:, : ppo.PROMPT]
    return left_right_2_no_padding(tensordict_utils.get_tensordict(batch, {"temperature": 1.0, **settings}))


def _predict(worker, role):
    from verl.workers.utils.padding import no_padding_2_padding

    data = _data({}, compute_loss=False)
    output = worker.infer_batch(data)["log_probs" if role == "actor" else "values"]
    return no_padding_2_padding(output, data).float() * ppo.rollouts()["response_mask"]


def _train(worker, role, architecture):
    from verl.utils import tensordict_utils

    if role == "critic":  # verl has loaded every weight but the value head's
        head = getattr(weights.unwrap(worker.engine.module[-1]), "output_layer", None)
        if head:
            head.load_state_dict(ppo.model(architecture, role, value_bias=False).lm_head.state_dict())
        worker.engine.optimizer.reload_model_params()
    predictions, norms = [_predict(worker, role)], []
    for _ in range(ppo.STEPS):
        old = {"old_log_probs": predictions[0], "values": predictions[0]}
        output = worker.train_mini_batch(_data(old, global_batch_size=ppo.BATCH, mini_batch_size=ppo.BATCH))
        norms += tensordict_utils.get(output, "metrics")["grad_norm"]
        predictions.append(_predict(worker, role))
    return {"predictions": torch.stack(predictions), "gradient_norms": torch.tensor(norms)}


def train(version, folder, model_path, architecture, roles, fp32=True, megatron=None, transformer=None):
    machine.start(version, folder)
    os.environ["DIST_INIT_METHOD"] = f"file://{folder}/store"  # this worker passes the rank itself
    return {
        role: _train(_worker(role, model_path, fp32, megatron or {}, transformer or {}), role, architecture)
        for role in roles
    }
