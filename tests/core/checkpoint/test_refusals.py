"""What one rank finds wrong, every rank raises, with its weights and optimizer as they were."""

import re
from dataclasses import replace

import pytest

from tests.checkpoints import job
from tests.checkpoints.job import Job
from tests.support.processes import patched

STAGES = Job(layout="pp2", bf16=True, fused=True)


@pytest.mark.ci("0.11", "0.21")
@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        ({}, {"scaled": (("output_layer", 0.1),)}, "UnsupportedError: (on rank 1: )?state.*no group of their own"),
        ({"tied": True}, {"tied": False}, "CheckpointException: .*output_layer"),
        ({"format": "dp_zero_gather_scatter"}, {"critic": True}, "UnsupportedError: .*its buckets hold"),
    ],
    ids=["group", "key", "buckets"],
)
def test_a_fault_of_the_last_stage_alone(saved, changes, message, tmp_path):
    saved = replace(STAGES, **saved)
    patched(job.uninterrupted, saved, tmp_path, ranks=2)
    first, last = patched(job.resumed_or_refused, replace(saved, **changes), tmp_path, ranks=2)
    assert "on rank 1" in first
    for refusal in (first, last):
        assert re.search(message, refusal, re.DOTALL)


@pytest.mark.core(">=0.15")
@pytest.mark.ci("0.16", "0.21")
@pytest.mark.parametrize("precision", [None, "remainders"])
def test_buckets_in_the_order_of_other_layers_even_in_the_same_format(precision, tmp_path):
    saved = Job(
        te=True, bf16=True, fused=True, ffn=64, architecture="qwen", precision=precision, format="dp_reshardable"
    )
    patched(job.uninterrupted, saved, tmp_path)
    assert "its parameters lie in another order" in patched(job.resumed_or_refused, replace(saved, te=False), tmp_path)
