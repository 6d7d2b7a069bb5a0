"""Fill a distributed optimizer from a checkpoint in another format or precision than the one that it asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mcompat.distcp.optimizers import FLATTENED, MAIN_WEIGHTS
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl import reader, remainders
from mcompat.patches.checkpoint.impl.saved_tensors import ByPosition, Piece, SavedTensors, pieces

_SAMPLE = 256  # elements of each parameter whose main weights are compared with its weights


@dataclass
class Filling:
    saved: SavedTensors
    has_moments: bool
    was_joined: bool  # whether an optimizer that keeps remainders saved whole main weights

    @property
    def _optimizer(self) -> Any:
        return self.saved.request.optimizer

    def _saved_weights(self, piece: Piece) -> torch.Tensor | None:
        sharding = self.saved.request.shardings.get(id(piece.parameter))
        if sharding is None or sharding.data.shape != piece.parameter.shape:
            return None
        try:
            reader.stored_like(self.saved.checkpoint, sharding, "")
        except UsageError:  # the weights were saved elsewhere
            return None
        return reader.read_like(self.saved.checkpoint, sharding, "", piece.span)

    def _name(self, piece: Piece) -> str:
        return str(getattr(self.saved.request.shardings.get(id(piece.parameter)), "key", "a parameter"))

    def _wants_remainders(self, piece: Piece) -> bool:
        return remainders.keeps_remainders_of(self._optimizer.optimizer, piece.parameter)

    def _stays_in_fp32(self, piece: Piece) -> bool:
        config = self._optimizer.config
        return piece.parameter.dtype is torch.float32 and bool(config.bf16 or config.fp16)

    def _are_remainders(self, main: torch.Tensor) -> bool:
        return main.dtype == torch.int16 or (self.saved.holds_remainders and torch.equal(main, main.round()))

    def _main(self, piece: Piece) -> torch.Tensor:
        # Such a parameter is its own main weight, and the precision-aware optimizer never updates its copy of it.
        weights = self._saved_weights(piece) if self._stays_in_fp32(piece) else None
        if weights is not None and weights.dtype == torch.float32:
            return weights
        main = self.saved.read(piece, "param")
        are_remainders, wants_remainders = self._are_remainders(main), self._wants_remainders(piece)
        if are_remainders == wants_remainders:
            return main
        weights = self._saved_weights(piece)
        if wants_remainders:
            return remainders.split(main, remainders.rounded(main, self.was_joined) if weights is None else weights)
        if weights is None or weights.dtype != torch.bfloat16:
            raise UnsupportedError(
                f"{self.saved.checkpoint.folder} holds only the remainders of the precision-aware optimizer's main "
                f"weights, without the bf16 {self._name(piece)} that is their other half. Resume with that optimizer"
            )
        return remainders.join(weights, main)

    def _compare_with_weights(self, piece: Piece) -> None:
        """A bucket does not name its parameters, but the weights do, and they are the main weights rounded."""
        main, weights = self.saved.read(piece, "param"), self._saved_weights(piece)
        if weights is None or self._stays_in_fp32(piece) or self._are_remainders(main):
            return
        main, weights, largest = main.float(), weights.float(), float(weights.abs().max())
        # FP8 weights are coarse, and with an overlapped gather the saved ones may be a step behind.
        is_rough = type(piece.parameter.data) is not torch.Tensor or self._optimizer.ddp_config.overlap_param_gather
        if is_rough and not self._wants_remainders(piece):
            agree = (main - weights).norm() <= 0.5 * weights.norm() or not largest
        else:
            agree = torch.allclose(main, weights, rtol=2**-7, atol=2**-14 * largest + 2**-24, equal_nan=True)
        if not agree:
            why = f"the main weights at the place of {self._name(piece)} are not its saved weights"
            if isinstance(self.saved, ByPosition):
                self.saved.refuse(why)
            raise UnsupportedError(f"{self.saved.checkpoint.folder} does not fit an optimizer of remainders: {why}")

    def _states(self, piece: Piece) -> list[str]:
        group, position = self._optimizer.model_param_group_index_map[piece.parameter]
        inner = self._optimizer.optimizer
        state = inner.state.get(inner.param_groups[group]["params"][position], {})
        return [
            name for name, value in state.items() if torch.is_tensor(value) and name not in ("step", "master_param")
        ]

    def check(self) -> None:
        """Raise whatever refusal `read` would meet, and any that a wrong order calls for, having read little."""
        held = list(pieces(self._optimizer))
        if held:
            self.saved.check_layout()
        for piece in held:
            for state in ("param", *(self._states(piece) if self.has_moments else ())):
                self.saved.check(piece, state)
            if isinstance(self.saved, ByPosition) or self._wants_remainders(piece):
                self._compare_with_weights(piece.first(_SAMPLE))
            if self.saved.holds_remainders:
                self._main(piece.first(_SAMPLE))

    @torch.no_grad()
    def read(self) -> dict[int, dict[str, torch.Tensor]]:
        """`param_state` for the flattened format, which the `load_state_dict` of every release accepts."""
        result = {}
        for index, piece in enumerate(pieces(self._optimizer)):
            tensors, main = self._optimizer._get_main_param_and_optimizer_states(piece.parameter), self._main(piece)
            tensors.pop("step", None)
            for state, target in tensors.items():
                if state in ("param", "master_param"):  # the offloading optimizer has both
                    target.copy_(main)
                else:
                    target.copy_(self.saved.read(piece, state) if self.has_moments else torch.zeros_like(target))
            tensors[MAIN_WEIGHTS[FLATTENED]] = tensors.pop("param")
            result[index] = tensors
        return result
