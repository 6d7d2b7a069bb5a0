"""`has` on checkouts whose version string says something else than their code."""

import re
import sys
from pathlib import Path

import pytest

from mcompat import UsageError
from mcompat.versions import FEATURES, has, installed

ATTENTION = """
raise ImportError("has() must not import this")
class Attention:
    def _adjust_key_value_for_inference(self):
        block_table = None
        return query, key, value, rotary_pos_emb, attn_mask_type{}
"""
FEATURE = "kv-adjust-returns-block-table"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    core = tmp_path / "megatron" / "core"
    (core / "transformer").mkdir(parents=True)
    (core / "__init__.py").touch()
    (core / "package_info.py").write_text("MAJOR = 0\nMINOR = 13\nPATCH = 0\nPRE_RELEASE = 'rc0'\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return core / "transformer" / "attention.py"


@pytest.mark.parametrize(("more", "expected"), [("", False), (", block_table", True)])
def test_the_code_decides_and_not_the_version(checkout, more, expected):
    checkout.write_text(ATTENTION.format(more))
    assert installed().version == "0.13.0rc0"
    assert [feature for feature in FEATURES if has(feature)] == [FEATURE] * expected
    assert "megatron" not in sys.modules


@pytest.mark.parametrize(("suffix", "text"), [(".py", "def ("), (".pyc", "")])
def test_source_that_cannot_be_read_is_an_error(checkout, suffix, text):
    checkout.with_suffix(suffix).write_text(text)
    with pytest.raises(UsageError, match=r"attention\.py is unreadable"):
        has(FEATURE)


def test_an_absent_package_has_nothing(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    assert not has(FEATURE)


@pytest.mark.parametrize("feature", ["router_replay", None, ["router-replay"]])
def test_an_unknown_feature_lists_the_known_ones(feature):
    with pytest.raises(UsageError, match=r"unknown feature .*; the features are .*router-replay"):
        has(feature)


def test_the_manual_lists_exactly_the_features():
    manual = (Path(__file__).parents[3] / "docs" / "differences-api.md").read_text()
    assert sorted(re.findall(r"^\| `([a-z0-9-]+)` \| 0\.", manual, re.MULTILINE)) == sorted(FEATURES)
