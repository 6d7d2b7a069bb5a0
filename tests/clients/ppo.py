"""PPO steps in plain torch on a transformers model: the numbers that a framework has to reproduce."""

import functools

import torch

from tests.clients import reference

ROLES = ("actor", "critic")
STEPS, BATCH, MICRO_BATCH, PROMPT, RESPONSE = 2, 4, 2, 4, 6
LR, WEIGHT_DECAY = 5e-4, 0.5
# PPO's clips are set out of reach: at a clip, a rounding error switches a token's gradient on or off.
NO_CLIP = 1000.0
CLIPS = {
    "actor": dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c"), NO_CLIP),
    "critic": {"cliprange_value": NO_CLIP},
}

# One step moves a prediction by about 1. Every core is held to the same reference, and so to every other core.
FP32 = {"atol": 2e-5, "rtol": 1e-5}
BF16 = {"atol": 0.1, "rtol": 0.1}


def rollouts():
    """Prompts padded on the left and responses on the right, all of different lengths."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(2, reference.VOCABULARY, (BATCH, PROMPT + RESPONSE), generator=generator)
    columns = torch.arange(PROMPT + RESPONSE)
    mask = (columns >= torch.tensor([[0], [2], [1], [0]])) & (columns < torch.tensor([[10], [8], [10], [7]]))
    return {
        "input_ids": tokens * mask,
        "responses": (tokens * mask)[:, PROMPT:],
        "attention_mask": mask.long(),
        "response_mask": mask[:, PROMPT:].long(),
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "advantages": torch.randn(BATCH, RESPONSE, generator=generator),
        "returns": torch.randn(BATCH, RESPONSE, generator=generator),
    }


def model(architecture, role, value_bias=True):
    built = reference.model(architecture)
    if role == "critic":
        built.lm_head = torch.nn.Linear(built.config.hidden_size, 1, bias=value_bias)
        for name, weight in built.lm_head.state_dict().items():
            weight.copy_(reference.random(f"value.{name}", weight.shape))
    return built


def _predict(built, role, data):
    """The log-probability or the value of each response token. Each sequence runs alone, without padding."""
    rows = []
    for tokens, mask in zip(data["input_ids"], data["attention_mask"].bool(), strict=True):
        logits = built(tokens[mask][None], use_cache=False).logits[0, :-1]
        outputs = logits if role == "critic" else logits.log_softmax(-1).gather(1, tokens[mask][1:, None])
        length = int(mask[PROMPT:].sum())
        rows.append(torch.nn.functional.pad(outputs[-length:, 0], (0, RESPONSE - length)))
    return torch.stack(rows)


def _token_losses(role, new, old, data):
    if role == "critic":
        return (new - data["returns"]) ** 2 / 2
    return -data["advantages"] * (new - old).exp()


@functools.cache
def expected(architecture, role, micro_batch=MICRO_BATCH, value_bias=True):
    """The predictions before and after each step, and each step's gradient norm.

    The loss is the mean over micro-batches of their mean over tokens.
    """
    built, data = model(architecture, role, value_bias), rollouts()
    optimizer = reference.adamw(built, LR, WEIGHT_DECAY)
    predictions, norms = [_predict(built, role, data)], []
    for _ in range(STEPS):
        losses = _token_losses(role, predictions[-1], predictions[0].detach(), data) * data["response_mask"]
        pairs = zip(losses.split(micro_batch), data["response_mask"].split(micro_batch), strict=True)
        optimizer.zero_grad()
        torch.stack([loss.sum() / mask.sum() for loss, mask in pairs]).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(built.parameters(), 1.0))
        optimizer.step()
        predictions.append(_predict(built, role, data))
    return {"predictions": torch.stack(predictions).detach(), "gradient_norms": torch.stack(norms)}
