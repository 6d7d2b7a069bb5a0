"""Answer questions about megatron-core from its source, so that a snapshot's version string cannot mislead."""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mcompat.errors import UsageError
from mcompat.versions.locate import installed, read_source

_Test = Callable[[ast.AST], bool]


class _Feature(NamedTuple):
    file: str  # under megatron/core
    definition: str  # "function", "Class" or "Class.method"
    test: _Test


def _exists(_: ast.AST) -> bool:
    return True


def _uses(name: str) -> _Test:
    """True if the definition has a variable, attribute, parameter or keyword of this name."""
    return lambda tree: any(name in (getattr(n, kind, None) for kind in ("id", "attr", "arg")) for n in ast.walk(tree))


def _returns(name: str) -> _Test:
    """True if a tuple that is returned, directly or through a variable, holds this variable."""

    def test(tree: ast.AST) -> bool:
        returned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
        variables = {node.id for node in returned if isinstance(node, ast.Name)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in variables:
                returned.append(node.value)
        items = (item for node in returned if isinstance(node, ast.Tuple) for item in node.elts)
        return any(getattr(item, "id", None) == name for item in items)

    return test


def _replicates_down_projection(tree: ast.AST) -> bool:
    values = (n.value for n in ast.walk(tree) if isinstance(n, ast.keyword) and n.arg == "linear_kv_down_proj")
    return any(_uses("linear")(value) for value in values)


_GPT, _SPECS = "models/gpt/gpt_model.py", "models/gpt/gpt_layer_specs.py"
_LAYER = "transformer/transformer_layer.py", "TransformerLayer._forward_attention"
_MTP = "transformer/multi_token_prediction.py", "MultiTokenPredictionLayer._get_embeddings"

_FEATURES = {
    "kv-adjust-returns-block-table": _Feature(
        "transformer/attention.py", "Attention._adjust_key_value_for_inference", _returns("block_table")
    ),
    "mla-qkv-returns-compressed": _Feature(
        "transformer/multi_latent_attention.py",
        "MLASelfAttention.get_query_key_value_tensors",
        _returns("q_compressed"),
    ),
    "forward-attention": _Feature(*_LAYER, _exists),
    "forward-attention-returns-residual": _Feature(*_LAYER, _returns("residual")),
    "preprocess": _Feature(_GPT, "GPTModel._preprocess", _exists),
    "preprocess-may-return-cos-sin": _Feature(_GPT, "GPTModel._preprocess", _uses("rotary_pos_cos_sin")),
    "preprocess-returns-padding-mask": _Feature(_GPT, "GPTModel._preprocess", _returns("padding_mask")),
    "mtp-embeddings": _Feature(*_MTP, _exists),
    "mtp-embeddings-returns-padding-mask": _Feature(*_MTP, _returns("padding_mask")),
    "mtp-embeddings-returns-input-mask": _Feature(*_MTP, _returns("mtp_input_mask")),
    "experts-spec-is-partial": _Feature(
        "models/gpt/moe_module_specs.py", "get_moe_module_spec_for_backend", _uses("partial")
    ),
    "mlp-spec-is-partial": _Feature(_SPECS, "get_mlp_module_spec_for_backend", _uses("partial")),
    "gated-fc1-stride": _Feature("transformer/mlp.py", "MLP.__init__", _uses("stride")),
    "mla-down-projections-replicated": _Feature(_SPECS, "", _replicates_down_projection),
    "router-replay": _Feature("transformer/moe/router_replay.py", "RouterReplay", _exists),
}

FEATURES = tuple(_FEATURES)


def has(feature: str) -> bool:
    """Whether the installed megatron-core has one of `FEATURES`, as published and before any patch.

    It reads the source and imports nothing. False if megatron-core is absent.
    """
    if not isinstance(feature, str) or feature not in _FEATURES:
        raise UsageError(f"unknown feature {feature!r}; the features are {', '.join(FEATURES)}")
    core = installed()
    return core is not None and _has(core.path, feature)


def _is_compiled(path: str) -> bool:
    try:
        read_source(path + "c")
    except OSError:
        return False
    return True


@functools.cache
def _has(root: str, feature: str) -> bool:
    file, definition, test = _FEATURES[feature]
    path = os.path.join(root, file)
    try:
        found: list[ast.AST] = [ast.parse(read_source(path))]
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not _is_compiled(path):
            return False
        raise UsageError(f"cannot tell whether megatron-core has {feature!r}: {path} is unreadable ({error})") from None
    for name in filter(None, definition.split(".")):
        found = [child for parent in found for child in _definitions(parent, name)]
    return any(map(test, found))


def _definitions(parent: ast.AST, name: str) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        # 0.21 moves a class's methods to a private base of the same name.
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name in (name, f"_{name}"):
            yield node
