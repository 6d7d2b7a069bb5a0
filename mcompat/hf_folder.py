"""What a Hugging Face model folder holds. Every error names the file."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from mcompat.errors import UsageError

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
PREDICTION_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_num_layers", "num_mtp_layers")
TOWER = re.compile(r"vis(?:ual|ion)|audio")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_PREDICTION = re.compile(r"(?:^|\.)mtp(?:_layers)?\.")


def is_past(name: str, layers: float) -> bool:
    """Whether a weight comes after so many layers of the language model. Multi-token prediction comes after all."""
    layer = _LAYER.search(name)
    return bool(_PREDICTION.search(name) or (layer and int(layer[1]) >= layers and not TOWER.search(name)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def names_in(path: Path) -> list[str]:
    """Reads the header alone, which also shows whether the file has its whole length."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise UsageError(f"{path} is missing")
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} is damaged, or is no safetensors file: {error}") from None


def weight_files(folder: Path) -> dict[str, str]:
    """Each weight's file: by the index if there is one, and otherwise by the files' headers."""
    if not (folder / INDEX).exists():
        files = [folder / SINGLE] if (folder / SINGLE).exists() else sorted(folder.glob("*.safetensors"))
        return {name: file.name for file in files for name in names_in(file)}
    files_of = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files_of, dict) or not all(isinstance(file, str) for file in files_of.values()):
        raise UsageError(f"{folder / INDEX} has no weight_map from names to files")
    return files_of


def checked(folder: Path) -> dict[str, str]:
    """`weight_files`, after checking that this is a model folder and that every weight is where it is said to be."""
    if not folder.is_dir():
        what = "is a file; give the folder that holds config.json" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} is no model folder: it {what}")
    if "model_type" not in read_json(folder / CONFIG):
        raise UsageError(f"{folder / CONFIG} has no model_type, so it is no transformers config")
    files_of = weight_files(folder)
    if not files_of:
        raise UsageError(f"{folder} has neither {SINGLE} nor {INDEX} with any weight; no other format is read")
    held = {file: set(names_in(folder / file)) for file in sorted(set(files_of.values()))}
    for name, file in files_of.items():
        if name not in held[file]:
            raise UsageError(f"{folder / file} lacks {name}, which {INDEX} says that it holds")
    return files_of


def read(path: Path, name: str) -> Any:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
