"""The selftest's stages. They mix old and new call styles on purpose, and none asks which release it runs on.

Each builds what it needs, so that one failure does not hide the others.
"""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import mcompat
from mcompat.selftest import layers, ppo, rollout
from mcompat.selftest.layout import Layout
from mcompat.selftest.models import LENGTH, PROMPT, initialize, make_config, make_model, make_trainer, random_tokens
from mcompat.selftest.passes import language_model_losses, multimodal_forward, outputs, packed_forward, padded_forward
from mcompat.selftest.weights import seed_weights

Metrics = dict[str, Any]

_TOLERANCE, _FP16_TOLERANCE = 1e-4, 5e-3
_BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


@dataclass(frozen=True)
class Run:
    layout: Layout
    folder: Path  # scratch space that all ranks share
    progress: Callable[[int, int], None]


def _difference(what: str, actual: Any, expected: Any, packed: bool = False, tolerance: float = 0.0) -> float:
    tolerance = tolerance or (_FP16_TOLERANCE if layers.attend_in_fp16(packed) else _TOLERANCE)
    difference = float((torch.as_tensor(actual) - torch.as_tensor(expected)).abs().max())
    if not difference <= tolerance:  # also catches NaN
        raise AssertionError(f"{what} differ by {difference:.3g}")
    return difference


def _tokens() -> torch.Tensor:
    return random_tokens(8)


def _plain_losses(steps: int = 3) -> list[float]:
    return language_model_losses(make_trainer(make_model()), _tokens(), steps)


def start(run: Run) -> Metrics:
    initialize(run.layout)
    return layers.describe()


def train(run: Run) -> Metrics:
    losses = _plain_losses()
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss did not fall: {losses}")
    return {"losses": losses}


def build_actor(run: Run) -> Metrics:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    logits = outputs(make_model(spec=get_gpt_layer_local_spec(normalization="RMSNorm"), vp_stage=None), _tokens())
    return {"difference": _difference("logits", logits, outputs(make_model(), _tokens()))}


def build_critic(run: Run) -> Metrics:
    def forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        values = padded_forward(model, tokens, positions)
        if model.post_process and (values.shape, values.dtype) != ((*tokens.shape, 1), torch.float32):
            raise AssertionError(f"values are {values.dtype} {tuple(values.shape)}")
        return values

    values = outputs(mcompat.attach_value_head(make_model()), _tokens(), width=1, forward=forward)
    return {"mean_value": float(values.mean())}


def _same_logits_with(keyword: str, make_mask: Callable[[torch.Tensor], torch.Tensor], run: Run) -> Metrics:
    def forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return padded_forward(model, tokens, positions, **{keyword: make_mask(positions)})

    model = make_model()
    return {"difference": _difference("logits", outputs(model, _tokens(), forward=forward), outputs(model, _tokens()))}


def rotary_keywords(run: Run) -> Metrics:
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams

    rotary = make_model().rotary_pos_emb
    packed = rotary(LENGTH, packed_seq_params=PackedSeqParams(qkv_format="thd"))
    sliced = rotary(LENGTH, cp_group=parallel_state.get_context_parallel_group())
    return {
        "difference": max(
            _difference("packed tables", packed, rotary(LENGTH, packed_seq=True)),
            _difference("tables", sliced, rotary(LENGTH)),
        )
    }


def cached_decoding(run: Run) -> Metrics:
    # Megatron has no KV cache under context parallelism, so those ranks split the batch instead.
    initialize(run.layout._replace(cp=1))
    try:
        model = rollout.make_rollout_model()
        tokens, cached = rollout.sample(rollout.with_cache(model, 8), 8, seed=0)
        return {"difference": _difference("cached and full logits", cached, outputs(model, tokens)[:, PROMPT - 1 : -1])}
    finally:
        initialize(run.layout)


def timers(run: Run) -> Metrics:
    from megatron.timers import DummyTimer, Timers

    real, trainer = Timers(log_level=2, log_option="max"), make_trainer(make_model())
    losses = []
    for timers in (None, lambda *args, **kwargs: DummyTimer(), real):
        losses += language_model_losses(trainer, _tokens(), 1, step_arguments=(Namespace(), timers))
    if not real("optimizer-inner-step").elapsed() > 0:
        raise AssertionError("the real timers recorded nothing")
    return {"difference": _difference("losses", losses, _plain_losses())}


def distributed_optimizer(run: Run) -> Metrics:
    losses = language_model_losses(make_trainer(make_model(), distributed_optimizer=True), _tokens())
    return {"difference": _difference("losses", losses, _plain_losses())}


def packed(run: Run) -> Metrics:
    losses = language_model_losses(make_trainer(make_model()), _tokens(), forward=packed_forward)
    return {"difference": _difference("packed and padded losses", losses, _plain_losses(), packed=True)}


def multimodal_rotary(run: Run) -> Metrics:
    model = make_model(make_config(mrope_section=[2, 1, 1]))
    forwards = (functools.partial(multimodal_forward, forward) for forward in (packed_forward, padded_forward))
    packed, padded = (outputs(model, _tokens(), forward=forward) for forward in forwards)
    return {"difference": _difference("packed and padded logits", packed, padded, packed=True)}


def _bf16_losses(config: dict[str, Any], optimizer: dict[str, Any]) -> list[float]:
    model = make_model(make_config(**_BF16, pipeline_dtype=torch.bfloat16, **config))
    trainer = make_trainer(model, distributed_optimizer=True, **_BF16, **optimizer)
    return language_model_losses(trainer, random_tokens(32))  # FP8 takes tokens in multiples of 16


def fp8(run: Run) -> Metrics:
    losses, expected = _bf16_losses({"fp8": "hybrid"}, {}), _bf16_losses({}, {})
    if losses == expected:
        raise AssertionError("FP8 changed no loss, so it was not used")
    return {"difference": _difference("FP8 and bf16 losses", losses, expected, tolerance=0.05)}


def precision_aware(run: Run) -> Metrics:
    losses = _bf16_losses({}, {"use_precision_aware_optimizer": True})
    return {"difference": _difference("losses", losses, _bf16_losses({}, {}), tolerance=0.01)}


def experts(run: Run) -> Metrics:
    config = make_config(num_moe_experts=4, moe_ffn_hidden_size=32, moe_token_dispatcher_type="alltoall")
    return {"losses": language_model_losses(make_trainer(make_model(config)), _tokens())}


def reinforce(run: Run) -> Metrics:
    history = []
    for iteration in ppo.train():
        history.append(iteration)
        run.progress(len(history), ppo.ITERATIONS)
    rewards, actor_losses, critic_losses = map(list, zip(*history, strict=True))
    if not rewards[-1] > 2 * rewards[0]:
        raise AssertionError(f"the reward did not rise: {rewards}")
    return {"rewards": rewards, "actor_losses": actor_losses, "critic_losses": critic_losses}


def _save(state: dict[str, Any], folder: Path) -> str:
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(state, str(folder))
    return str(folder)


def resume(run: Run) -> Metrics:
    from megatron.core import dist_checkpointing

    def state(model: Any, optimizer: Any, is_loading: bool) -> dict[str, Any]:
        weights = model.module.sharded_state_dict()
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading=is_loading)}

    first, second = (make_trainer(make_model(), distributed_optimizer=True) for _ in range(2))
    language_model_losses(first, _tokens(), 2)
    folder = _save(state(*first, is_loading=False), run.folder / "resume")
    loaded = dist_checkpointing.load(state(*second, is_loading=True), folder)
    second.model.module.load_state_dict(loaded["model"])
    second.optimizer.load_state_dict(loaded["optimizer"])
    losses = language_model_losses(second, _tokens())
    return {"losses": losses, "difference": _difference("losses", losses, language_model_losses(first, _tokens()))}


def critic_from_policy(run: Run) -> Metrics:
    from megatron.core import dist_checkpointing

    policy = seed_weights(make_model(), seed=1)
    folder = _save(policy.sharded_state_dict(), run.folder / "policy")
    critic = mcompat.attach_value_head(make_model())
    critic.load_state_dict(dist_checkpointing.load(critic.sharded_state_dict(), folder))
    expected = outputs(mcompat.attach_value_head(policy), _tokens(), width=1)
    return {"difference": _difference("values", outputs(critic, _tokens(), width=1), expected)}


STAGES: dict[str, Callable[[Run], Metrics]] = {
    "start": start,
    "train": train,
    "build-actor": build_actor,
    "build-critic": build_critic,
    "loss-mask": functools.partial(_same_logits_with, "loss_mask", lambda positions: (positions >= PROMPT).float()),
    "padding-mask": functools.partial(_same_logits_with, "padding_mask", lambda positions: positions >= LENGTH - 2),
    "rotary-keywords": rotary_keywords,
    "cached-decoding": cached_decoding,
    "timers": timers,
    "distributed-optimizer": distributed_optimizer,
    "experts": experts,
    "packed": packed,
    "multimodal-rotary": multimodal_rotary,
    "fp8": fp8,
    "precision-aware": precision_aware,
    "ppo": reinforce,
    "save-and-resume": resume,
    "critic-from-policy": critic_from_policy,
}
