"""Tokenizer classes that only changed their names."""

from mcompat.engine import Patch, alias
from mcompat.patches._declare import on

_TOKENIZERS = "megatron.core.datasets.megatron_tokenizer"

PATCHES = [
    Patch(
        id="legacy-tokenizer-name",
        symptom="ImportError: cannot import name 'MegatronLegacyTokenizer'",
        doc="""0.15 renamed `datasets.megatron_tokenizer.MegatronTokenizer` to `MegatronLegacyTokenizer`. Both names
        mean that class up to 0.16, its last release.""",
        when=on(">=0.11,<0.17"),
        actions=[
            alias(f"{_TOKENIZERS}:MegatronLegacyTokenizer", f"{_TOKENIZERS}:MegatronTokenizer", when=on("<0.15")),
            alias(f"{_TOKENIZERS}:MegatronTokenizer", f"{_TOKENIZERS}:MegatronLegacyTokenizer", when=on(">=0.15")),
        ],
    ),
]
