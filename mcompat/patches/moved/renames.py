"""Classes and modules that only changed their names."""

from mcompat.engine import Patch, alias, alias_module
from mcompat.patches.moved._declare import on

_ENGINES = "megatron.core.inference.engines"
_TOKENIZERS = "megatron.core.datasets.megatron_tokenizer"

PATCHES = [
    Patch(
        id="custom-layers-module",
        symptom="ModuleNotFoundError: No module named 'megatron.core.transformer.custom_layers.transformer_engine'",
        doc="""0.17 removed this old name of `extensions.transformer_engine`. It is the same module again, and can go
        when mbridge imports the new name.""",
        when=on(">=0.17"),
        actions=[
            alias_module(
                "megatron.core.transformer.custom_layers.transformer_engine",
                "megatron.core.extensions.transformer_engine",
            )
        ],
    ),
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
    Patch(
        id="legacy-tokenizer-name",
        symptom="ImportError: cannot import name 'MegatronLegacyTokenizer'",
        doc="""0.15 renamed `datasets.megatron_tokenizer.MegatronTokenizer` to `MegatronLegacyTokenizer`. Both names
        mean that class up to 0.16, its last release. It can go when 0.16 is no longer supported.""",
        when=on(">=0.11,<0.17"),
        actions=[
            alias(f"{_TOKENIZERS}:MegatronLegacyTokenizer", f"{_TOKENIZERS}:MegatronTokenizer", when=on("<0.15")),
            alias(f"{_TOKENIZERS}:MegatronTokenizer", f"{_TOKENIZERS}:MegatronLegacyTokenizer", when=on(">=0.15")),
        ],
    ),
]
