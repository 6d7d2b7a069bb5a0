"""Read the job that `--job` describes: options, a config file, or a checkpoint that holds its config."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from mcompat import _settings
from mcompat.errors import UsageError
from mcompat.versions.job import DEFAULTS, SHORT

_NAMES = {**{name: name for name in DEFAULTS}, **SHORT, "num_experts": "num_moe_experts"}
_NUMBER_LISTS = ("rampup_batch_size", "moe_aux_loss_coeff", "mscale", "mscale_all_dim")
_SAVED = ("run_config.yaml", "transformer_config.json")  # by Megatron-Bridge, and by verl
_LARGEST, _DEEPEST = 16 * 2**20, 32


class Described(NamedTuple):
    options: dict[str, Any]
    unread: list[str]  # given by name, and read by no known difference


def _value(name: str, given: Any, source: str) -> Any:
    """Text and JSON alike become the type of the option's default."""
    words, default = re.findall(r"""[^\s,\[\]()'"]+""", str(given).lower()), DEFAULTS[name]
    if words in ([], ["none"], ["null"], ["~"]):
        return None
    try:
        if name == "moe_router_load_balancing_type":
            return words
        if name in _NUMBER_LISTS:
            numbers = [float(word) for word in words]
            return numbers if numbers[1:] else numbers[0]
        if isinstance(default, str):
            return " ".join(words)
        [word] = words
        if isinstance(default, bool):
            return _settings.switch(word)
        if (name in SHORT.values() or default == 1) <= (value := type(default)(word)) < math.inf:
            return value
    except ValueError:
        pass
    kind = {bool: "true or false", int: "a positive whole number"}.get(type(default), "a number")
    raise UsageError(f"{name}={given!r} in {source} is not understood; it takes {kind}")


def _parsed(path: Path) -> Any:
    if path.stat().st_size > _LARGEST:
        raise UsageError(f"{path} is larger than {_LARGEST >> 20} MiB, so it is no config")
    if path.suffix.lower() not in (".yaml", ".yml"):
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise UsageError(f"{path} is not JSON, and not named .yaml: {error}") from None
    try:
        import yaml  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(f"reading {path} needs PyYAML: pip install pyyaml") from None
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader)  # builds no objects, whatever the tags
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {error}") from None


def _saved_in(folder: Path) -> Any:
    if (latest := folder / "latest_checkpointed_iteration.txt").is_file():
        step = latest.read_text("utf-8-sig", "replace").strip()
        folder /= f"iter_{step:0>7}" if step.isdigit() else step
    if saved := next((folder / name for name in _SAVED if (folder / name).is_file()), None):
        return _parsed(saved)
    from mcompat.distcp.stored import Checkpoint

    common = Checkpoint(folder).common
    return {name: getattr(common[name], "state", common[name]) for name in ("args", "config") if name in common}


def _leaves(tree: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > _DEEPEST:
        raise RecursionError
    if isinstance(tree, dict) and id(tree) not in seen:  # YAML can refer to one section many times
        seen.add(id(tree))
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from _leaves(value, (*path, str(key)), seen)
            elif not (isinstance(value, list) and any(isinstance(item, (list, dict)) for item in value)):
                yield (*path, str(key)), value


def _from_file(path: Path, overridden: Container[str]) -> dict[str, Any]:
    try:
        leaves = list(_leaves(_saved_in(path) if path.is_dir() else _parsed(path), (), set()))
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; --job takes KEY=VALUE, a file or a checkpoint"
        ) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a config") from None
    known = [(name, place, given) for place, given in leaves if (name := _NAMES.get(place[-1].replace("-", "_")))]
    if not known:
        raise UsageError(f"{path} holds none of Megatron's options; give them as KEY=VALUE")
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, place, given in known:
        if name not in overridden and (value := _value(name, given, str(path))) is not None:
            found[name][".".join(place)] = value
    options = {}
    for name, places in found.items():
        values = {place: places[place] for place in (name, f"model.{name}") if place in places} or places
        if len(set(map(str, values.values()))) > 1:
            raise UsageError(f"{path} has different values at {' and '.join(values)}; add {name}=VALUE to choose")
        options[name] = next(iter(values.values()))
    return options


def read(items: Sequence[str]) -> Described:
    """An option that is given by name overrides a file's."""
    options, unread = {}, []
    files = [item for item in items if "=" not in item or os.path.exists(item)]
    pairs = " ".join(item for item in items if item not in files)
    for key, text in re.findall(r"([\w-]*)\s*=\s*(.*?)(?=[\s,]+[\w-]+\s*=|$)", pairs, re.DOTALL):
        key = key.lower().lstrip("-").replace("-", "_")
        if key in _NAMES:
            options[_NAMES[key]] = _value(_NAMES[key], text, "--job")
        elif nearest := get_close_matches(key, _NAMES, 1, 0.9 if len(key) > 3 else 0):
            raise UsageError(f"--job has no option {key!r}. Did you mean {nearest[0]}?")
        else:
            unread.append(key)
    if files[1:]:
        raise UsageError(f"--job takes one file or checkpoint, and KEY=VALUE for the rest; got {' and '.join(files)}")
    return Described({**(_from_file(Path(files[0]).expanduser(), options) if files else {}), **options}, unread)
