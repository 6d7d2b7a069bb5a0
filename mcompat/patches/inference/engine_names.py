"""Inference engines that only changed their names."""

from mcompat.engine import Patch, alias
from mcompat.patches._declare import on

_ENGINES = "megatron.core.inference.engines"

PATCHES = [
    Patch(
        id="static-engine-name",
        symptom="ImportError: cannot import name 'StaticInferenceEngine' from 'megatron.core.inference.engines'",
        doc="""0.12 renamed `MCoreEngine` to `StaticInferenceEngine`. The new name means the old class, and can go when
        0.11 is no longer supported.""",
        when=on(">=0.11,<0.12"),
        actions=[
            alias(f"{_ENGINES}:StaticInferenceEngine", f"{_ENGINES}.mcore_engine:MCoreEngine"),
            alias(f"{_ENGINES}:AbstractEngine", f"{_ENGINES}.abstract_engine:AbstractEngine"),
        ],
    ),
]
