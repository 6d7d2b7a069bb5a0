"""Score the same tokens with the engine and with Megatron."""

from __future__ import annotations

import math
import operator
import os
from typing import Any, NamedTuple

import torch

from mcompat.errors import RolloutError, UsageError
from mcompat.rollout import _engines, _scoring
from mcompat.rollout._engines.base import Engine
from mcompat.rollout._together import Together
from mcompat.value_head.head import chunks_of


class _Tolerance(NamedTuple):
    largest: float
    mean: float


# In 16 bits single tokens stray far, so a small error in all of them shows only in the mean.
_TOLERANCES = {
    torch.float32: _Tolerance(1e-3, 1e-3),
    torch.float16: _Tolerance(0.1, 0.01),
    torch.bfloat16: _Tolerance(0.75, 0.08),
}


def _sequences(tokens: Any, engine: Engine) -> list[list[int]]:
    try:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in tokens]
        sequences = [[operator.index(token) for token in row] for row in rows]
    except TypeError:
        sequences = []
    if not sequences or not all(sequences):
        raise UsageError(f"tokens must be one or more non-empty sequences of token ids, not {tokens!r:.80}")
    for sequence in sequences:
        if min(sequence) < 0 or max(sequence) >= engine.vocabulary:
            raise UsageError(
                f"token ids must be from 0 to {engine.vocabulary - 1}, not {min(sequence)} to {max(sequence)}"
            )
    return [sequence[: engine.longest] for sequence in sequences]


def _tolerance(chunks: list[Any], engine: Engine | None) -> _Tolerance:
    dtypes = {parameter.dtype for chunk in chunks for parameter in chunk.parameters()}
    dtypes |= {engine.dtype} if engine else set()
    uses_te = any("transformer_engine" in type(module).__module__ for module in chunks[0].modules())
    may_use_tf32 = uses_te or torch.get_float32_matmul_precision() != "highest"
    if may_use_tf32 and torch.cuda.is_available() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]) for dtype in dtypes)


def check_agreement(model: Any, engine: Any, tokens: Any, *, tolerance: float | None = None) -> float:
    """The largest gap between the engine's and the Megatron model's log-probabilities of `tokens`, on any rank.

    Call it on every rank, with `engine=None` on those that drive none; their `tokens` are not read. `tokens` holds
    sequences of token ids, without padding. Pass sequences that the engine has seen, so that a stale prefix cache
    shows. Raises `RolloutError` on every rank if the gap is above `tolerance`, whose default follows the dtype.
    """
    together, share = Together(), None
    with together.attempt():
        if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
            raise UsageError(f"tolerance must be None or a number of at least 0, not {tolerance!r}")
        chunks, adapter = chunks_of(model), None if engine is None else _engines.adapt(engine)
        sequences = _sequences(tokens, adapter) if adapter else []
        limits = _tolerance(chunks, adapter) if tolerance is None else _Tolerance(tolerance, tolerance)
        share = limits, adapter.vocabulary if adapter else 0
    # An engine that spans ranks has collectives of its own, so all must be fit to start.
    limits, vocabulary = map(max, zip(*together.gather(share), strict=True))
    if not vocabulary:
        raise UsageError("engine is None on every rank")

    scored = []
    with together.attempt():
        scored = adapter.score(sequences) if adapter else []
    claims: dict[tuple[int, ...], list[list[float]]] = {}  # ranks that share an engine give the same sequences
    for results in together.gather(scored):
        for result in results:
            claims.setdefault(tuple(result.tokens), []).append(result.log_probs)

    own = {}
    try:
        own = _scoring.score(chunks, list(map(list, claims)), vocabulary)
    except UsageError as error:  # any other is raised in the middle of Megatron's collectives
        together.error = error
    rows = list(claims.values())
    gaps = [abs(row[position - 1] - value) for (number, position), value in own.items() for row in rows[number]]
    gaps = [math.inf if math.isnan(gap) else gap for gap in gaps]
    maxima, sums, counts = zip(*together.gather((max(gaps, default=0.0), sum(gaps), len(gaps))), strict=True)
    largest, mean = max(maxima), sum(sums) / sum(counts)
    if largest > limits.largest or mean > limits.mean:
        raise RolloutError(
            f"the engine's log-probabilities are up to {largest:.3g} from Megatron's, and {mean:.3g} on average; "
            f"{limits.largest:g} and {limits.mean:g} are allowed. Likely causes are a missed sync, a cache that was "
            "not reset, a wrong weight, or a config that the two sides read differently."
        )
    return float(largest)
