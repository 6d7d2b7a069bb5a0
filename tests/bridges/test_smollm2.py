"""A real model, on one row for each bridge. These tests download 270 MB."""

import pytest

from tests.bridges import checkpoints
from tests.bridges.drivers import assert_round_trip, round_trip, run

pytestmark = [pytest.mark.slow, pytest.mark.core("==0.16.*")]


def test_round_trip():
    saved = checkpoints.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    results = run(round_trip, saved, ranks=1)
    print(f"largest difference {(results[0][0] - saved.logits).abs().max():.1e}, {len(results[0][1])} tensors")
    assert_round_trip(saved, results)
