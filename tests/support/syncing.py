"""What every kind of rollout engine is put through."""

import types

import torch

from mcompat import MCompatError
from mcompat.rollout import check_agreement, sync_weights

# Of different lengths, and the first longer than a block of vLLM's cache.
TOKENS = [[(7 * index + row) % 100 for index in range(length)] for row, length in enumerate([45, 9, 1])]
BUCKET = 10_000  # smaller than the embedding, and than a layer
NORM = "model.layers.1.post_attention_layernorm.weight"


def outcome(function, *args, **kwargs):
    """The result, or the text of mcompat's error."""
    try:
        return function(*args, **kwargs)
    except MCompatError as error:
        return f"{type(error).__name__}: {error}"


def edited(driver, edit):
    """A bridge whose export is `edit` of the real one, as a dict."""
    return types.SimpleNamespace(export_weights=lambda chunks: edit(dict(driver.stream(chunks))).items())


def faults(driver, chunks, engine):
    """The outcome of each faulty export, and then the gap after a proper one."""
    edits = {
        "unknown": lambda weights: {**weights, "model.layers.0.mlp.extra.bias": weights[NORM]},
        "missing": lambda weights: {
            name: weight for name, weight in weights.items() if "1.self_attn.k_proj" not in name
        },
        "shape": lambda weights: {**weights, NORM: weights[NORM][:-1]},
    }
    results = {name: outcome(sync_weights, chunks, edited(driver, edit), engine) for name, edit in edits.items()}
    sync_weights(chunks, edited(driver, lambda weights: {**weights, NORM: weights[NORM] * 1.01}), engine)
    results["one wrong tensor"] = outcome(check_agreement, chunks, engine, TOKENS)
    sync_weights(chunks, driver.bridge, engine)
    return {**results, "recovered": check_agreement(chunks, engine, TOKENS)}


def assert_faults_caught(results):
    assert "did not take these weights:\n  model.layers.0.mlp.extra.bias: it has no such" in results["unknown"]
    assert "got no weight:\n  model.layers.1.self_attn.k_proj.weight\nTo" in results["missing"]
    assert f"{NORM}: its shape there is [32], not [31]" in results["shape"]
    assert_disagrees(results["one wrong tensor"])
    assert results["recovered"] < 1e-4


def assert_disagrees(result):
    assert str(result).startswith("RolloutError: the engine's log-probabilities are up to")


def log_probs(logits, tokens):
    return logits[:, :-1].log_softmax(-1).gather(2, torch.as_tensor(tokens)[:, 1:, None])[..., 0]
