"""Copy a checkpoint's first layers, with everything around them."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from mcompat import hf_folder
from mcompat.errors import UsageError
from mcompat.hf_folder import CONFIG, INDEX
from mcompat.selftest.model.request import text_part


def _shorten(config: dict[str, Any], count: int) -> None:
    total = config["num_hidden_layers"]
    for name, value in config.items():
        if name == "mlp_only_layers":
            config[name] = [layer for layer in value or () if layer < count]
        elif isinstance(value, (list, str)) and len(value) == total and ("layer" in name or "pattern" in name):
            config[name] = value[:count]
        elif name == "first_k_dense_replace":
            config[name] = min(value, count)
        elif name in hf_folder.PREDICTION_FIELDS:
            config[name] = 0
    config["num_hidden_layers"] = count


def first_layers(source: Path, count: int, target: Path) -> Path:
    """The folder to test: `source` itself if it has no more layers than that. Other layers are never read."""
    from safetensors.torch import save_file

    config = hf_folder.read_json(source / CONFIG)
    if not isinstance(total := text_part(config).get("num_hidden_layers"), int):
        raise UsageError(f"{source / CONFIG} has no num_hidden_layers, which --first-layers needs")
    if count >= total:
        return source
    _shorten(text_part(config), count)
    target.mkdir()
    hf_folder.write_json(target / CONFIG, config)
    for code in source.glob("*.py"):
        shutil.copy(code, target)
    stored = {name: file for name, file in hf_folder.weight_files(source).items() if not hf_folder.is_past(name, count)}
    copies = {file: f"part-{number}.safetensors" for number, file in enumerate(sorted(set(stored.values())))}
    for file, copy in copies.items():
        tensors = {name: hf_folder.read(source / file, name) for name in stored if stored[name] == file}
        save_file(tensors, target / copy, {"format": "pt"})
    hf_folder.write_json(target / INDEX, {"metadata": {}, "weight_map": {n: copies[f] for n, f in stored.items()}})
    return target
