"""Seeded random pairs of a save and a load: releases, layouts, layers, optimizer, groups and format.

`RESUME_SEEDS=FIRST:END` and `RESUME_RELEASES` choose them. A seed always gives the same draw from the same releases.
"""

import os
import random
from dataclasses import replace
from typing import NamedTuple

from tests.checkpoints.job import Job
from tests.checkpoints.scenarios import LAYERED_RATES, Scenario

_BY_POSITION = ("dp_reshardable", "dp_zero_gather_scatter")
# What the model is and how it has been trained.
_FIXED = {
    "architecture": ("llama", "llama", "qwen", "deepseek"),
    "moe": (False, False, True),
    "tied": (False, True),
    "bf16": (True, True, False),
    "distributed": (True, True, True, False),
    "scaled": ((), LAYERED_RATES[:1], LAYERED_RATES, (("output_layer", 0.5),), (("layers.0.", 0.5),)),
    "steps": (2, 2, 2, 0),
}
# What the resumed job may choose anew.
_FREE = {
    "layout": ("one", "dp2", "tp2", "pp2", "ep2"),
    "te": (False, True),
    "fused": (False, True),
    "precision": (None, None, "remainders", "remainders", "whole"),
    "format": (None, None, "fully_reshardable", "dp_reshardable", "dp_reshardable", "dp_zero_gather_scatter"),
    "buckets": (False, True),
    "experts_apart": (False, True),
    "fully_parallel": (False, False, True),
    "is_loading": (True, True, False),
    "lr": (1e-2, 1e-3),
}


class Draw(NamedTuple):
    name: str
    saver: str
    loader: str
    scenario: Scenario

    @property
    def excuse(self):
        """A pattern for the one refusal that is in order. Without cause for any, it matches nothing."""
        saved, resumed = self.scenario
        is_by_position = saved.distributed and saved.format in _BY_POSITION
        sizes = [job.layout.replace("dp2", "one") for job in (saved, resumed)]
        is_moved = sizes[0] != sizes[1] or saved.buckets or resumed.buckets or saved.te != resumed.te or saved.moe
        return "UnsupportedError: .* which loads only with" if is_by_position and is_moved else "(?!)"


def _possible(job, version):
    """The nearest job that Megatron can run."""
    job = replace(job, moe=job.moe or job.architecture == "deepseek")
    if job.layout == ("tp2" if job.moe else "ep2"):
        job = replace(job, layout="ep2" if job.moe else "tp2")
    precision = job.precision if job.distributed and job.bf16 else None
    # A stage numbers its layers from zero, so a rule by number would pick other layers.
    scaled = () if job.scaled[:1] == (("layers.0.", 0.5),) and job.layout == "pp2" else job.scaled
    # The two copies of a tied weight would drift apart, and a checkpoint holds one.
    scaled = () if job.tied and job.scaled[:1] == (("output_layer", 0.5),) else scaled
    apart = job.experts_apart and job.moe and job.layout != "ep2" and job.runs_on(version)
    return replace(job, precision=precision, fused=job.fused or bool(precision), scaled=scaled, experts_apart=apart)


def draw(seed, releases):
    source = random.Random(seed)
    saver, loader = source.choice(releases), source.choice(releases)
    saved = Job(**{name: source.choice(values) for name, values in {**_FIXED, **_FREE}.items()})
    changes = {name: source.choice(values) for name, values in _FREE.items() if source.random() < 0.5}
    saved, resumed = _possible(saved, saver), _possible(replace(saved, **changes), loader)
    scaled = saved.scaled and resumed.scaled
    return Draw(f"draw-{seed}", saver, loader, Scenario(replace(saved, scaled=scaled), replace(resumed, scaled=scaled)))


def chosen():
    seeds = range(*map(int, os.environ.get("RESUME_SEEDS", "0:0").split(":")))
    return [draw(seed, os.environ["RESUME_RELEASES"].split()) for seed in seeds]
