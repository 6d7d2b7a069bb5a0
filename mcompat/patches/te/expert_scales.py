"""The FP8 state of TransformerEngine's grouped experts is saved and loaded.

A checkpoint holds one piece of it for each expert. 0.11 cuts it as TransformerEngine 1 wrote it, and fails. 0.11 and
0.12 join the pieces only inside an FP8 context, so a resumed layer has the first one alone. Up to 0.18, a recipe that
keeps no state cannot be saved with TransformerEngine 2.21.

On every release a piece mixes the scales of all of a rank's experts. The patch notes in it how many those were, so
that a load into another number drops the scales with a warning, where Megatron gives them to other tensors.
"""

from __future__ import annotations

from types import ModuleType

from mcompat.engine import Journal, Patch, custom
from mcompat.patches.te._targets import EXTENSION, is_real


def install(extension: ModuleType, journal: Journal) -> None:
    from mcompat.patches.te.impl import expert_scales

    expert_scales.install(extension.TEGroupedLinear, journal)


PATCH = Patch(
    id="te-expert-scales",
    symptom="KeyError: 'scale_inv_fwd'",
    when={"megatron-core": ">=0.11", "transformer-engine": ">=2"},
    actions=[custom(EXTENSION, install, needed=is_real)],
)
