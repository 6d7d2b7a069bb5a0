"""What Megatron's own code passes to each of its functions, and so to a framework's override of one.

A receiver's class is rarely written down, so a function gets the one call of its name that fits its signature best. A
layer is built and called under the name of its place in a GPT, which `_PLACES` knows. A keyword that is passed only
under a condition is left out.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mcompat.scan.expressions import last_name

_GPT_PATH = (
    *("gpt_model", "language_model_embedding", "transformer_block", "transformer_layer", "attention"),
    *("multi_latent_attention", "mlp", "moe_layer", "schedules"),
)
# Each place, and the names of the classes that can stand there.
_PLACES = {
    **dict.fromkeys(["layer", "layer_spec"], ".*TransformerLayer"),
    **dict.fromkeys(["output_layer", "linear_qkv", "linear_fc1"], ".*ColumnParallelLinear"),
    **dict.fromkeys(["linear_proj", "linear_fc2"], ".*RowParallelLinear"),
    "embedding": "LanguageModelEmbedding",
    "rotary_pos_emb": ".*RotaryEmbedding",
    "decoder": "TransformerBlock",
    "mtp": "MultiTokenPredictionBlock",
    "self_attention": "(.*Self|MultiLatent|)Attention",
    "core_attention": ".*DotProductAttention",
    "mlp": "MLP|MoELayer",
    "router": ".*Router",
    "experts": ".*(Sequential|Grouped)MLP",
    "shared_experts": "SharedExpertMLP",
}
_FOR_CUDA_GRAPHS = re.compile("cuda_?graph|MoETransformerLayer")
_Definition = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Site(NamedTuple):
    module: str
    caller: str | None  # the method that makes the call, if it is made on `self`
    spellings: tuple[str, ...]
    keywords: frozenset[str]
    unpacks: bool


def _keys(node: ast.AST, dictionaries: Mapping[str, set[str]]) -> set[str]:
    if isinstance(node, ast.Dict):
        return {key.value for key in node.keys if isinstance(key, ast.Constant) and isinstance(key.value, str)}
    if isinstance(node, ast.Call) and last_name(node) == "dict":
        return {keyword.arg for keyword in node.keywords if keyword.arg}
    return dictionaries.get(node.id, set()) if isinstance(node, ast.Name) else set()


def _dictionaries(statements: Sequence[ast.stmt]) -> dict[str, set[str]]:
    """The keys that a function puts into its local dictionaries outside any branch."""
    found: dict[str, set[str]] = defaultdict(set)
    for node in statements:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
                found[last_name(target)].add(str(target.slice.value))
            elif isinstance(target, ast.Name):
                found[target.id] = set(_keys(node.value, found))
    return found


def _receiver(call: ast.Call) -> str:
    return last_name(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def _goes_to_a_base(call: ast.Call) -> bool:
    explicit = _receiver(call)[:1].isupper() and [last_name(first) for first in call.args[:1]] == ["self"]
    return explicit or _receiver(call) == "super"


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            yield prefix + child.name, child
        elif isinstance(child, (ast.stmt, ast.ExceptHandler)):
            yield from _functions(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


class Calls:
    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        functions = [pair for module, tree in trees.items() for pair in _functions(tree, f"{module}:")]
        self._placed: list[tuple[re.Pattern[str], _Site]] = []
        self._sites: dict[str, list[_Site]] = defaultdict(list)
        self.hands_to: dict[str, str] = {}  # each method that gives its `**kwargs` to another, and that other
        for location, function in functions:
            if _FOR_CUDA_GRAPHS.search(location):
                continue
            dictionaries = _dictionaries(function.body)
            for call in ast.walk(function):
                if not isinstance(call, ast.Call) or _goes_to_a_base(call):
                    continue
                self._add(location, call, dictionaries)
                rest = [last_name(keyword.value) for keyword in call.keywords if not keyword.arg]
                if function.args.vararg and rest == ["kwargs"] and _receiver(call) == "self":
                    self.hands_to.setdefault(location, f"{location.rpartition('.')[0]}.{last_name(call)}")

    def _add(self, location: str, call: ast.Call, dictionaries: Mapping[str, set[str]]) -> None:
        unpacked = [_keys(keyword.value, dictionaries) for keyword in call.keywords if not keyword.arg]
        keywords = frozenset(keyword.arg for keyword in call.keywords if keyword.arg).union(*unpacked)
        starred = [isinstance(argument, ast.Starred) for argument in call.args]
        spellings = tuple(map(last_name, call.args[: [*starred, True].index(True)]))
        site = _Site(location.partition(":")[0], None, spellings, keywords, any(starred) or bool(unpacked))
        name, is_on_self = last_name(call.func), _receiver(call) == "self"
        if name == "apply_module" and isinstance(call.func, ast.Call):  # `apply_module(self.mlp)(...)`
            self._add_placed(last_name(call.func.args[0]), "forward", site)
        elif name == "build_module" and spellings:
            self._add_placed(spellings[0], "__init__", site._replace(spellings=spellings[1:]))
        elif name in _PLACES:
            self._add_placed(name, "__init__" if _receiver(call) == "submodules" else "forward", site)
        elif name not in ("forward", "__init__"):
            self._sites[name].append(site._replace(caller=location if is_on_self else None))

    def _add_placed(self, place: str, method: str, site: _Site) -> None:
        if place in _PLACES and _is_on_the_path(site):
            self._placed.append((re.compile(rf"({_PLACES[place]})\.{method}"), site))

    def passed(self, location: str, parameters: Sequence[str]) -> list[Any] | None:
        """The caller, the number of positions and the keywords; None if nothing calls it. `parameters` lacks `self`."""
        module, _, entry = location.partition(":")
        listed = [parameter for parameter in parameters if parameter != "/"]
        names = [parameter.rstrip("=") for parameter in listed]
        positional = next((index for index, each in enumerate(listed) if each.startswith("*")), len(listed))
        required = {parameter for parameter in listed if parameter.isidentifier()}

        def fits(site: _Site) -> bool:
            count = len(site.spellings)
            named = site.keywords.intersection(names[count:])
            if count > positional or (named != site.keywords and not (placed and "**kwargs" in listed)):
                return False
            return site.unpacks or entry.endswith(".__init__") or required <= {*names[:count], *named}

        def rank(site: _Site) -> tuple[bool, bool, int]:
            evidence = len(site.keywords.intersection(names)) + sum(map(str.__eq__, site.spellings, names))
            return site.module == module, _is_on_the_path(site), len(site.keywords) if placed else evidence

        is_a_layers = entry.endswith((".forward", ".__init__"))
        placed = [site for pattern, site in self._placed if pattern.fullmatch(entry)] if is_a_layers else []
        best = max(filter(fits, placed or self._sites.get(entry.rpartition(".")[2], [])), key=rank, default=None)
        return best and [best.caller, len(best.spellings), *sorted(best.keywords)]


def _is_on_the_path(site: _Site) -> bool:
    return site.module.rpartition(".")[2] in _GPT_PATH and site.module.startswith("megatron.core.")
