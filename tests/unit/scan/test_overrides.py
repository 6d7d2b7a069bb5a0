"""tests/core/scan runs such subclasses on the real releases."""

import pytest

from mcompat.engine import Patch, wrap
from mcompat.patches._declare import kept_from_overrides
from mcompat.scan.render import spans

LAYER = "from megatron.core.transformer import TransformerLayer\nclass Own(TransformerLayer):\n"
ATTENTION = "from megatron.core.transformer.attention import SelfAttention\nclass Own(SelfAttention):\n"
INIT = " def __init__(self, config, submodules, layer_number=1, hidden_dropout=None): ..."
SPLIT = " def get_query_key_value_tensors(self, hidden_states, key_value_states=None): ...\n"
ROTARY = "from megatron.core.models.common.embeddings import RotaryEmbedding\n"

BREAKS = [
    (LAYER + INIT, "Own.__init__", "does not take", "0.11-0.12"),
    (ATTENTION + SPLIT, "Own.get_query_key_value_tensors", "split_qkv, which Megatron passes", "0.11-0.14"),
    (
        ATTENTION + SPLIT + " def forward(self, *a, **k):\n  return super().forward(*a, **k)",
        *("Own.get_query_key_value_tensors", "split_qkv", "0.11-0.14"),
    ),
    (LAYER + " def _forward_mlp(self, *a, **k): ...", "Own._forward_mlp", "is never called", "0.12-0.21"),
    (
        ROTARY + "def forward(self, length, offset=0, packed_seq=False): ...\nRotaryEmbedding.forward = forward",
        *("RotaryEmbedding.forward", "cp_group", "0.11-0.15"),
    ),
]
HARMLESS = [
    LAYER + " def __init__(self, *args, **kwargs): ...\n def forward(self, *args, **kwargs): ...",
    LAYER + " def __init__(self, size): ...",  # fits no release, so the program builds it itself
    LAYER + " def a_method_of_its_own(self): ...",
    LAYER + " def _forward_mlp(self, *a, **k): ...\ndef use(layer):\n layer._forward_mlp()",
    ATTENTION + SPLIT + " def forward(self, *a, **k): ...",  # Megatron's `forward` was the only caller
    "from megatron.core.models.gpt import GPTModel\nclass Own(GPTModel):\n def forward(self, input_ids): ...",
]


@pytest.mark.parametrize(("source", "name", "words", "works_on"), BREAKS)
def test_an_override_is_found_where_megatrons_call_does_not_fit_it(findings, source, name, words, works_on):
    found = findings(source)
    assert {(f.kind, f.name, f.status, spans(f.works_on)) for f in found} == {("override", name, "uncovered", works_on)}
    assert len(found) + len(found[0].works_on) == 11
    assert all(words in finding.message for finding in found)


@pytest.mark.parametrize("source", HARMLESS)
def test_an_override_that_works_everywhere_has_no_finding(findings, source):
    assert findings(source) == []


def test_an_abstract_method_that_the_base_gained(findings):
    source = """
        from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
        import abc
        class Own(MoETokenDispatcher, abc.ABC):
            def token_permutation(self, *args): ...
            def token_unpermutation(self, *args): ...
    """
    assert findings(source, "0.12") == []
    messages = {finding.name: finding.message for finding in findings(source, "0.13")}
    assert "does not define the abstract " in messages["Own"] and "token_dispatch" in messages["Own"]


def test_a_patch_covers_only_the_keywords_that_it_keeps_from_an_override(verdicts):
    target = "megatron.core.transformer.transformer_layer:TransformerLayer.__init__"

    def status(*entries):
        patch = Patch("made-up", "", {"megatron-core": ""}, [wrap(target, print)], covers=entries)
        return verdicts(LAYER + INIT, "0.16", [patch])[0][1]

    assert status(*kept_from_overrides("__init__", "pg_collection", "vp_stage")) == "covered"
    assert status(*kept_from_overrides("__init__", "pg_collection")) == "uncovered"
    assert status(*kept_from_overrides("forward", "pg_collection", "vp_stage")) == "uncovered"
    assert status(f"{target}(pg_collection)", f"{target}(vp_stage)") == "uncovered"
