"""slime's `train.py`: PPO with an actor and a critic, on recorded rollouts."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.clients import reference
from tests.clients.commands import chat, logs, pair

LR = 1e-3


def reward(tokens):
    return 1.0 if len(tokens) % 3 else -0.5


def record(folder, steps):
    for step, batch in enumerate(steps):
        samples = [
            {"index": index, "tokens": tokens.tolist(), "response_length": count, "reward": reward(tokens)}
            for index, (tokens, count) in enumerate(batch)
        ]
        torch.save({"samples": [{**sample, "status": "completed"} for sample in samples]}, folder / f"rollout{step}.pt")


def train(site, folder, output, start):
    """Each rollout's value loss and mean log-probability. `start` has the actor's and the critic's weights."""
    critic = {"load": str(start[1]), "save": f"{folder}/{output}/critic"}
    (folder / "roles.yaml").write_text(json.dumps({"megatron": [{"role": "critic", "overrides": critic}]}))
    options = f"""
        {reference.QWEN3_FLAGS} --vocab-size {reference.VOCABULARY} --init-method-std 0 --hf-checkpoint {folder}/model
        --load-debug-rollout-data {folder}/rollout{{rollout_id}}.pt --disable-rollout-global-dataset
        --actor-num-nodes 1 --actor-num-gpus-per-node 1 --num-gpus-per-node 1 --advantage-estimator ppo
        --num-rollout {chat.STEPS} --rollout-batch-size {chat.BATCH} --global-batch-size {chat.BATCH}
        --micro-batch-size {chat.MICRO_BATCH} --lr {LR} --lr-decay-style constant --weight-decay 0 --adam-beta2 0.999
        --load {start[0]} --save {folder}/{output}/actor --save-interval {chat.SAVED_AT}
        --save-hf {folder}/{output}/export{{rollout_id}} --megatron-config-path {folder}/roles.yaml
    """
    command = [site.python, Path(__file__).parent / "programs" / "in_local_ray.py", f"{site.path['slime']}/train.py"]
    # Compiling its loss takes a minute.
    log = site.run([*command, *options.split()], folder, CUDA_DEVICE_MAX_CONNECTIONS="1", TORCHDYNAMO_DISABLE="1")
    columns = (re.findall(rf"{name}': ([-\d.e]+)", log) for name in ("value_loss", "rollout/log_probs"))
    return [float(value) for row in zip(*columns, strict=True) for value in row]


def in_transformers(folder, steps):
    """slime's defaults: no discount, a mean over each response and then over the batch, and one step a rollout."""
    actor, critic = chat.load(folder), chat.load(folder)
    critic.lm_head = torch.nn.Linear(critic.config.hidden_size, 1)
    for weight in critic.lm_head.parameters():
        weight.data.zero_()
    optimizers, logged = {model: reference.adamw(model, LR, 0.0) for model in (actor, critic)}, []
    for batch in steps:
        losses, means = {actor: 0, critic: 0}, []
        for tokens, count in batch:
            values, logits = (model(tokens[None]).logits[0, -count - 1 : -1] for model in (critic, actor))
            chosen = logits.log_softmax(-1).gather(1, tokens[-count:, None])
            losses[critic] += (reward(tokens) - values).square().mean() / len(batch)
            losses[actor] -= ((reward(tokens) - values.detach()) * chosen).mean() / len(batch)
            means.append(chosen.mean().item())
        logged += [losses[critic].item(), sum(means) / len(batch)]
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            losses[model].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return dict(enumerate(logged))


def test_train_save_resume_and_export(tmp_path):
    model, steps = chat.save_model(tmp_path / "model"), chat.batches()
    record(tmp_path, steps)
    logged = train(pair.FIRST, tmp_path, "first", [model, model])
    saved = [tmp_path / "first" / role for role in ("actor", "critic")]
    for folder in saved:
        logs.go_back(folder, chat.SAVED_AT - 1)  # slime numbers a checkpoint by its last rollout
    resumed = train(pair.SECOND, tmp_path, "second", saved)
    export = chat.load(tmp_path / "second" / f"export{chat.EXPORTED_AT - 1}")
    mean = -sum(chat.loss(export, [row]).item() for row in steps[chat.EXPORTED_AT]) / chat.BATCH
    assert mean == pytest.approx(logged[2 * chat.EXPORTED_AT + 1], abs=pair.FROM_TRANSFORMERS)
    pair.check(logged, in_transformers(model, steps), resumed, 2 * chat.SAVED_AT)
