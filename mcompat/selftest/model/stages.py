"""The stages of a model's round trip. Each runs on every rank, and needs those before it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mcompat import hf_folder
from mcompat._together import from_every_rank, rank, together
from mcompat.errors import UsageError
from mcompat.selftest.layout import Layout
from mcompat.selftest.model import drivers, reference, shortening
from mcompat.selftest.model.request import Request, text_part
from mcompat.value_head.head import attach_value_head

Metrics = dict[str, Any]

_TOLERANCE = 1e-4  # of a token's error over its own size: a trained model's activations span orders of magnitude


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((actual.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1)).max())


def _raise_first(problem: str | None) -> None:
    for first in filter(None, from_every_rank(problem)):
        raise AssertionError(first)


class RoundTrip:
    ESSENTIAL = ("transformers", "load")  # nothing can follow if one of these fails

    def __init__(self, request: Request, layout: Layout, scratch: Path, progress: Callable[[int, int], None]) -> None:
        self.request, self.layout, self.scratch, self.progress = request, layout, scratch, progress
        self.folder = Path(request.path)

    @property
    def stages(self) -> dict[str, Callable[[], Metrics]]:
        return {stage.__name__: stage for stage in (self.transformers, self.load, self.logits, self.export, self.save)}

    def transformers(self) -> Metrics:
        with together("run the model in transformers"):
            if rank() == 0:
                if self.request.first_layers:
                    self.folder = shortening.first_layers(self.folder, self.request.first_layers, self.scratch / "part")
                model = reference.load(self.folder, self.request.trust_remote_code)
                self.expected = reference.outputs(model, reference.tokens_for(model), self.progress)
        self.folder, self.expected = from_every_rank((self.folder, vars(self).get("expected")))[0]
        self.config = hf_folder.read_json(self.folder / hf_folder.CONFIG)
        self.stored = hf_folder.weight_files(self.folder)
        return {"note": f"{len(self.expected['layers'])} layers, {self.expected['tokens'].shape[1]} tokens"}

    def load(self) -> Metrics:
        from megatron.core import parallel_state, tensor_parallel

        sizes = {"expert_model_parallel_size": self.request.ep}
        if self.config["model_type"] == "gpt_oss":  # Megatron cannot split experts that have a bias
            sizes["expert_tensor_parallel_size"] = 1
        parallel_state.initialize_model_parallel(self.layout.tp, self.layout.pp, **sizes)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.driver = drivers.DRIVERS[self.request.bridge](str(self.folder), self.request.trust_remote_code)
        if text_part(self.config).get("vocab_size", 0) % self.layout.tp:
            self.driver.pad_vocabulary(self.layout.tp)
        self.chunks = self.driver.build(attach_value_head if "score.weight" in self.stored else None)
        return {"note": f"with {self.request.bridge}"}

    def _watch_layers(self, errors: dict[int, float]) -> None:
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

        expected = self.expected["layers"]

        def compare(layer: Any, args: Any, output: Any) -> None:
            hidden, number = output[0] if isinstance(output, tuple) else output, layer.layer_number - 1
            if layer.config.sequence_parallel:
                hidden = gather_from_sequence_parallel_region(hidden)
            hidden = hidden[-reference.KEPT :].transpose(0, 1)
            if layer.config.num_layers == len(expected) and hidden.shape == expected[number].shape:
                errors[number] = _error(hidden, expected[number])
            self.progress(number + 1, layer.config.num_layers)

        for chunk in self.chunks:
            for name, module in chunk.named_modules():
                if name.rpartition(".")[0].endswith("decoder.layers") and not hf_folder.TOWER.search(name):
                    module.register_forward_hook(compare)

    def logits(self) -> Metrics:
        errors: dict[int, float] = {}
        self._watch_layers(errors)
        inputs = {"input_ids": (tokens := self.expected["tokens"].cuda())}
        if "mrope_section" in str(self.config):  # text has the same position on all three axes
            inputs["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device).repeat(3, 1, 1)
        logits = drivers.forward(self.chunks, inputs)
        found = [error for part in from_every_rank(errors) for error in part.items()]
        for number, error in sorted(found):
            if not error <= _TOLERANCE:
                raise AssertionError(f"layer {number} is the first that differs from transformers', by {error:.2g}")
        expected, difference, problem = self.expected["logits"], 0.0, None
        if logits is not None:
            logits = logits[:, -reference.KEPT :, : expected.shape[-1]].cpu()
            difference = float((logits - expected).abs().max())
            if not (error := _error(logits, expected)) <= _TOLERANCE:
                where = ", after the last layer" if found else ""
                problem = f"the logits differ from transformers' by {error:.2g}{where}"
        _raise_first(problem)
        return {"difference": max(from_every_rank(difference))}

    def _is_stored(self, name: str, weight: torch.Tensor) -> bool:
        """The model is in fp32, which holds every value of a narrower type."""
        stored = hf_folder.read(self.folder / self.stored[name], name)
        return bool(torch.equal(stored.float(), weight.cpu().float()))

    def export(self) -> Metrics:
        seen, problem = set(), None
        for name, weight, *_ in self.driver.stream(self.chunks):
            seen.add(name)
            self.progress(len(seen), len(self.stored))
            if problem is None and name not in self.stored:
                problem = f"{name} is exported, and the checkpoint has no such weight"
            elif problem is None and not self._is_stored(name, weight):
                problem = f"{name} is exported with other values than {self.stored[name]} has"
        _raise_first(problem)
        return {"note": f"{len(seen)} of {len(self.stored)} tensors", "difference": 0.0}

    def save(self) -> Metrics:
        """This also shows that the export has left out no weight of the model."""
        saved, problem = self.scratch / "saved", None
        self.driver.save(self.chunks, saved)
        del self.chunks
        if rank() == 0:
            try:
                self._check_folder(saved)
            except (AssertionError, UsageError) as error:
                problem = str(error)
        _raise_first(problem)
        return {"note": "transformers loads it", "difference": 0.0}

    def _check_folder(self, saved: Path) -> None:
        files = hf_folder.checked(saved)
        for done, name in enumerate(files.keys() & self.stored):
            self.progress(done, len(files))
            if not self._is_stored(name, hf_folder.read(saved / files[name], name)):
                raise AssertionError(f"{name} is saved with other values than {self.stored[name]} has")
        for code in self.folder.glob("*.py"):
            shutil.copyfile(code, saved / code.name)
        model = reference.load(saved, self.request.trust_remote_code)
        logits = reference.outputs(model, self.expected["tokens"], self.progress)["logits"]
        if not (error := _error(logits, self.expected["logits"])) <= _TOLERANCE:
            raise AssertionError(f"transformers' logits for the saved folder differ by {error:.2g}")
