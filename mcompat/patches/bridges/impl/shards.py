"""Write a stream of weights in the layout of the checkpoint that they were loaded from, and account for every name."""

from __future__ import annotations

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from mcompat import weights as declarations
from mcompat._together import rank, size, together, unshared
from mcompat.engine import warn_once
from mcompat.errors import UsageError
from mcompat.hf_folder import CONFIG, INDEX, PREDICTION_FIELDS, SINGLE, is_past, read, read_json, write_json
from mcompat.patches.bridges.impl.hf_config import text_config

Stream = Iterable[tuple[str, Any]]

_ADDED = "model-added.safetensors"
# What the parts of a quantized weight add to its name.
_QUANTIZED = ("_scale_inv", "_scale", "_blocks", "_scales", "_packed", "_shape")
_OF_INPUTS = (".input_scale", ".activation_scale")  # of no use beside a dequantized weight


@dataclass
class Source:
    """The checkpoint that the model came from."""

    folder: Path
    files: Mapping[str, str]
    config: Any
    may_omit: Callable[[str], bool] = lambda name: False

    def read(self, name: str) -> Any:
        return read(self.folder / self.files[name], name)

    @property
    def is_tied(self) -> bool:
        return any(getattr(part, "tie_word_embeddings", False) for part in (self.config, text_config(self.config)))

    def is_prediction_layer(self, name: str) -> bool:
        return is_past(name, getattr(text_config(self.config), "num_hidden_layers", math.inf))


class _Writer:
    """Holds a file's tensors until the last has come. Every rank follows the names; one writes each file."""

    def __init__(self, folder: Path, layout: Mapping[str, str], every: int | None, spill: str | None) -> None:
        self.folder, self.spill = folder, spill
        self.layout = dict(layout) if len(set(layout.values())) > 1 else dict.fromkeys(layout, SINGLE)
        self.other = _ADDED if len(set(self.layout.values())) > 1 else SINGLE
        self.awaited: dict[str, set[str]] = defaultdict(set)
        for name, file in self.layout.items():
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise UsageError(f"the source's {INDEX} puts {name} in {file}, outside the folder")
            self.awaited[file].add(name)
        writers = range(0, size(), every) if every else [0]
        files = sorted({*self.awaited, self.other})
        self.own = {file for number, file in enumerate(files) if writers[number % len(writers)] == rank()}
        self.held: dict[str, dict[str, Any]] = defaultdict(dict)
        self.files: dict[str, str] = {}
        self.bytes = 0

    def add(self, name: str, tensor: Any) -> None:
        if name in self.files:  # a tied embedding comes once for each of its stages
            return
        file = self.files[name] = self.layout.get(name, self.other)
        self.bytes += tensor.nbytes
        if file in self.own:
            self.held[file][name] = self._kept(tensor, self.held[file].values())
        self.awaited[file].discard(name)
        if not self.awaited[file] and file != self.other:
            self._flush(file)

    def _kept(self, tensor: Any, others: Iterable[Any]) -> Any:
        tensor = tensor.detach().cpu().contiguous()
        if self.spill:
            save_file({"": tensor}, path := f"{self.spill}/{len(self.files)}")
            return load_file(path)[""]  # mapped, not read
        return tensor.clone() if any(other.data_ptr() == tensor.data_ptr() for other in others) else tensor

    def _flush(self, file: str) -> None:
        if tensors := self.held.pop(file, None):
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, self.folder / file, {"format": "pt"})

    def finish(self) -> set[str]:
        for file in list(self.held):
            self._flush(file)
        if self.other == SINGLE:
            return {SINGLE}
        if rank() == 0:
            write_json(self.folder / INDEX, {"metadata": {"total_size": self.bytes}, "weight_map": self.files})
        return {*self.files.values(), INDEX}


def _pulled(stream: Stream) -> Iterator[tuple[str, Any]]:
    try:
        for name, tensor, *_ in stream:
            yield name, tensor
    except Exception as error:
        raise unshared(error) from error.__cause__


def _with_tied_head(stream: Stream, source: Source) -> Iterator[tuple[str, Any]]:
    """A tied model's head is written if the source has it, as a copy of the embedding."""
    heads = [name for name in source.files if name.endswith("lm_head.weight") and not source.is_prediction_layer(name)]
    embedding, seen = None, set()
    for name, tensor in stream:
        seen.add(name)
        if source.is_tied and name.endswith("embed_tokens.weight") and not source.is_prediction_layer(name):
            embedding = tensor
        yield name, tensor
    if embedding is not None and "score.weight" not in seen:
        yield from ((name, embedding) for name in heads if name not in seen)


def _check_tie(writer: _Writer, source: Source, name: str, tensor: Any, kept: dict[str, Any]) -> None:
    if source.is_tied and name in ("model.embed_tokens.weight", "lm_head.weight") and name not in writer.files:
        kept[name] = tensor
        if len(kept) == 2 and "lm_head.weight" not in source.files and not torch.equal(*kept.values()):
            raise UsageError(
                "the model has an lm_head.weight of its own, which transformers would replace with the embedding; "
                "set tie_word_embeddings=False in the bridge's Hugging Face config"
            )


def _settle(writer: _Writer, source: Source, strict: bool) -> bool:
    """Deal with the source's weights that the model did not give. Returns whether the model was dequantized."""
    text = text_config(source.config)
    predicts = all(getattr(text, field, None) != 0 for field in PREDICTION_FIELDS)
    copied, missing, dequantized = [], [], False
    for name in sorted(source.files.keys() - writer.files):
        if any(name.endswith(part) and name.removesuffix(part) in writer.files for part in _QUANTIZED):
            dequantized = True
        elif name.endswith(_OF_INPUTS) and f"{name.rpartition('.')[0]}.weight" in writer.files:
            continue
        elif source.is_prediction_layer(name):
            copied += [name] * predicts
        elif name.endswith("rotary_emb.inv_freq") or (name.endswith(".bias") and _is_zero(source, name)):
            copied.append(name)
        elif not (source.may_omit(name) or declarations.is_optional(name)):
            missing.append(name)
    declarations.reject_unsaved(missing, strict)
    if any(map(source.is_prediction_layer, copied)):
        warn_once(f"The model has no multi-token prediction layers. They are saved as {source.folder} has them.")
    for name in sorted(copied, key=source.files.__getitem__):
        writer.add(name, source.read(name))
    return dequantized


def _is_zero(source: Source, name: str) -> bool:
    return not name.startswith("score.") and not source.read(name).any()


def write(
    stream: Stream, folder: Path, source: Source, strict: bool = True, every: int | None = None, spill: bool = False
) -> set[str]:
    """Call on every rank. With `every`, each rank whose number it divides writes a share. Returns the files' names."""
    stream, tied = _with_tied_head(_pulled(stream), source), dict[str, Any]()
    with together(f"save {folder.parent}"):
        try:
            with tempfile.TemporaryDirectory(dir=folder if spill and rank() == 0 else None) as scratch:
                writer = _Writer(folder, source.files, every, scratch if spill else None)
                for name, tensor in stream:
                    _check_tie(writer, source, name, tensor, tied)
                    writer.add(name, tensor)
                if _settle(writer, source, strict) and rank() == 0 and (folder / CONFIG).exists():
                    _forget_quantization(folder / CONFIG)
                files = writer.finish()
        except Exception:
            for _ in stream:  # the export is collective
                pass
            raise
    return files


def _forget_quantization(path: Path) -> None:
    config = read_json(path)
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    write_json(path, config)
