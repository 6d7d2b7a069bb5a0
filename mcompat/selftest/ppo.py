"""PPO on a task with a checkable reward: count upwards from the prompt's last token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import mcompat
from mcompat.selftest import rollout
from mcompat.selftest.models import LENGTH, PROMPT, VOCABULARY, Trainer, make_model, make_trainer
from mcompat.selftest.passes import log_probabilities, outputs, train_step

Own = Callable[[torch.Tensor], torch.Tensor]

ITERATIONS = 12
_BATCH = 64
_EPOCHS = 2
_CLIP = 0.2
_DISCOUNT = 0.3


class Iteration(NamedTuple):
    reward: float
    actor_loss: float
    critic_loss: float


def _discounted(rewards: torch.Tensor) -> torch.Tensor:
    returns = rewards.clone()
    for position in reversed(range(LENGTH - 1)):
        returns[:, position] += _DISCOUNT * returns[:, position + 1]
    return returns


def _update(actor: Trainer, critic: Trainer, tokens: torch.Tensor) -> Iteration:
    actions = tokens.roll(-1, 1)
    generated = torch.zeros_like(tokens, dtype=torch.float32)
    generated[:, PROMPT - 1 : -1] = 1
    rewards = (actions == (tokens + 1) % VOCABULARY) * generated
    returns = _discounted(rewards)
    advantages = returns - outputs(critic.model, tokens, width=1)[..., 0]
    taken = advantages[generated.bool()]
    advantages = (advantages - taken.mean()) / taken.std()
    old = log_probabilities(outputs(actor.model, tokens), actions)

    def policy_losses(logits: torch.Tensor, own: Own) -> torch.Tensor:
        ratio = (log_probabilities(logits, own(actions)) - own(old)).exp()
        gain = torch.minimum(ratio * own(advantages), ratio.clamp(1 - _CLIP, 1 + _CLIP) * own(advantages))
        return -gain * own(generated)

    def value_losses(values: torch.Tensor, own: Own) -> torch.Tensor:
        return (values[..., 0] - own(returns)).square() * own(generated)

    for _ in range(_EPOCHS):
        losses = train_step(actor, tokens, policy_losses), train_step(critic, tokens, value_losses)
    return Iteration(float(rewards.sum() / generated.sum()), *losses)


def train() -> Iterator[Iteration]:
    actor = make_trainer(make_model())
    critic = make_trainer(mcompat.attach_value_head(make_model()))
    sampler = rollout.make_rollout_model()
    for iteration in range(ITERATIONS):
        sampler.load_state_dict(actor.model.module.state_dict())
        # Megatron has no KV cache under context parallelism.
        cached = sampler.config.context_parallel_size == 1
        next_logits = rollout.with_cache(sampler, _BATCH) if cached else rollout.without_cache(sampler)
        yield _update(actor, critic, rollout.sample(next_logits, _BATCH, seed=iteration)[0])
