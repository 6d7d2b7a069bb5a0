"""Turn a language model into a critic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import torch

from mcompat.engine import signature_of
from mcompat.errors import UsageError

Model = TypeVar("Model")

_DATA_PARALLEL_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "_BaseDataParallel", "FSDPModule"}
_WITH_BIAS = "build the critic with mcompat.attach_value_head(model, bias=True)"


class ValueHead(torch.nn.Module):
    """Stands where the output layer stood and gives one fp32 value for each token, on every tensor-parallel rank.

    The parameter has a name of its own, so that no loader can mistake it for the vocabulary matrix.
    """

    gather_output = True

    def __init__(self, config: Any, tp_group: Any, like: torch.Tensor, seed: int) -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.tp_group = tp_group
        self._std, self._seed = config.init_method_std, seed
        self.value_weight = torch.nn.Parameter(torch.empty(1, config.hidden_size, dtype=like.dtype, device=like.device))
        # Each rank sees a part of the sequence, so Megatron has to sum this gradient over the ranks.
        self.value_weight.sequence_parallel = config.sequence_parallel
        self.value_weight.is_embedding_or_output_parameter = True
        self.value_bias: torch.nn.Parameter | None
        self.register_parameter("value_bias", None)
        self.reset_parameters()

    def add_bias(self) -> None:
        if self.value_bias is None:
            self.value_bias = torch.nn.Parameter(self.value_weight.new_zeros(1))
            self.value_bias.sequence_parallel = self.sequence_parallel

    def obstacle(self, weight: torch.Tensor, bias: torch.Tensor) -> str | None:
        """Why `assign` cannot take these."""
        if weight.shape != self.value_weight.shape or bias.shape != (1,):
            return f"its shape is {tuple(weight.shape)}, and the head's {tuple(self.value_weight.shape)}: one label"
        if self.value_bias is None and bias.any() and hasattr(self.value_weight, "main_grad"):
            return f"it has a bias, and a model inside DDP cannot gain one; {_WITH_BIAS}"
        return None

    def assign(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        if bias.any():
            self.add_bias()
        with torch.no_grad():
            self.value_weight.copy_(weight)
            if self.value_bias is not None:
                self.value_bias.copy_(bias)

    def reset_parameters(self) -> None:
        # A generator of its own gives every rank the same head, however the ranks were seeded.
        generator = torch.Generator().manual_seed(self._seed)
        with torch.no_grad():
            self.value_weight.copy_(self._std * torch.randn(self.value_weight.shape, generator=generator, device="cpu"))

    @property
    def weight(self) -> torch.Tensor:
        return self.value_weight

    def forward(
        self,
        input_: torch.Tensor,
        weight: torch.Tensor | None = None,
        runtime_gather_output: bool | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> tuple[torch.Tensor, None]:
        if weight is not None and weight is not self.value_weight:
            raise UsageError("a critic's embeddings were tied again; leave share_embeddings_and_output_weights False")
        with torch.autocast(input_.device.type, enabled=False):
            bias = None if self.value_bias is None else self.value_bias.float()
            values = torch.nn.functional.linear(input_.float(), self.value_weight.float(), bias)
        if self.sequence_parallel:
            from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

            values = gather_from_sequence_parallel_region(
                values, tensor_parallel_output_grad=False, group=self.tp_group
            )
        return values, None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
        from megatron.core.transformer.utils import sharded_state_dict_default

        holder = torch.nn.Module()
        holder.value_weight, holder.value_bias = self.value_weight, self.value_bias
        # Releases before 0.16 know only the global groups.
        groups = (
            {"tp_group": self.tp_group} if "tp_group" in signature_of(sharded_state_dict_default).parameters else {}
        )
        state: dict[str, Any] = sharded_state_dict_default(holder, prefix, sharded_offsets, metadata, **groups)
        # Megatron sets a flag on this entry of every untied model. It is never written.
        state[f"{prefix}weight"] = LocalNonpersistentObject(None)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A policy's output layer is passed over; another critic's one-row layer is taken."""
        output_layer, bias = state_dict.pop(f"{prefix}weight", None), state_dict.pop(f"{prefix}bias", None)
        state_dict.pop(f"{prefix}_extra_state", None)
        if output_layer is not None and output_layer.shape[0] == 1:
            state_dict.setdefault(f"{prefix}value_weight", output_layer)
            if bias is not None and bias.any():
                if self.value_bias is None:
                    refuse_bias(f"{prefix}bias")
                state_dict.setdefault(f"{prefix}value_bias", bias)
        if self.value_bias is None and f"{prefix}value_bias" in state_dict:
            refuse_bias(f"{prefix}value_bias")
        if self.value_bias is not None and f"{prefix}value_weight" in state_dict:
            state_dict.setdefault(f"{prefix}value_bias", torch.zeros(1))
        if f"{prefix}value_weight" in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def refuse_bias(name: str) -> NoReturn:
    raise UsageError(f"the checkpoint holds a critic with a bias, {name}, and this value head has none; {_WITH_BIAS}")


def _refuse_labels(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("this model has a value head and so no language-model loss; call it without labels")


def chunks_of(model: Any) -> list[Any]:
    chunks = list(model) if isinstance(model, (list, tuple)) else [model]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise UsageError(f"expected a Megatron model or a list of its pipeline chunks, not {model!r:.80}")
    return chunks


def head_of(model: Any) -> ValueHead | None:
    """None for a policy, and on all pipeline stages but the last."""
    modules = (module for chunk in chunks_of(model) for module in chunk.modules())
    return next((module for module in modules if isinstance(module, ValueHead)), None)


def _language_model(chunk: Any) -> Any:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    found = [module for module in chunk.modules() if isinstance(module, LanguageModule)]
    innermost = [module for module in found if not any(_holds(module, other) for other in found)]
    if len(innermost) != 1:
        raise UsageError(
            f"{type(chunk).__name__} holds {len(innermost)} Megatron language models; pass one, such as a GPTModel"
        )
    return innermost[0]


def _holds(outer: Any, inner: Any) -> bool:
    return outer is not inner and any(module is inner for module in outer.modules())


def _obstacles(chunk: Any, language_model: Any) -> Iterator[str]:
    classes = {base.__name__ for module in chunk.modules() for base in type(module).__mro__}
    if classes & _DATA_PARALLEL_WRAPPERS or any(hasattr(parameter, "main_grad") for parameter in chunk.parameters()):
        yield (
            "the model is already inside DistributedDataParallel (DDP) or FSDP, whose buffers would miss the head; "
            "attach it before wrapping the model and building the optimizer"
        )
    if getattr(language_model.config, "mtp_num_layers", None):
        yield "multi-token prediction needs the vocabulary layer; build the critic with mtp_num_layers=None"
    if language_model.config.defer_embedding_wgrad_compute:
        yield "defer_embedding_wgrad_compute needs the vocabulary layer; build the critic without it"


def _untie(chunk: Any, language_model: Any) -> None:
    # Wrappers keep a copy of the flag, and Megatron reads the outermost one when it reduces gradients.
    for module in chunk.modules():
        if getattr(module, "share_embeddings_and_output_weights", False):
            module.share_embeddings_and_output_weights = False
    if language_model.pre_process:
        for flag in ("shared_embedding", "zero_out_wgrad"):
            vars(language_model.embedding.word_embeddings.weight).pop(flag, None)


def attach_value_head(model: Model, *, seed: int = 0, bias: bool = False, **callback_arguments: Any) -> Model:
    """Replace the output layer of a model, or of a list of pipeline chunks, with a value head. Returns `model`.

    Called without labels, the model then gives fp32 values shaped [batch, sequence, 1]. Call this on every rank,
    before wrapping the model in DDP. The head's first weights depend on `seed` alone, and a `bias` starts at
    zero. The keywords that mbridge passes to a callback are accepted, and not needed.
    """
    if unknown := callback_arguments.keys() - {"pre_process", "post_process", "config", "hf_config"}:
        raise UsageError(f"attach_value_head() has no argument {', '.join(sorted(unknown))}")
    pairs = [(chunk, _language_model(chunk)) for chunk in chunks_of(model)]
    for pair in pairs:
        for obstacle in _obstacles(*pair):
            raise UsageError(f"cannot attach a value head: {obstacle}")
    for chunk, language_model in pairs:
        _untie(chunk, language_model)
        if language_model.post_process and not isinstance(old := language_model.output_layer, ValueHead):
            like = next(old.parameters(), None)
            like = next(language_model.parameters()) if like is None else like
            head = ValueHead(language_model.config, getattr(old, "tp_group", None), like, seed)
            language_model.output_layer = head.train(old.training)
            language_model.compute_language_model_loss = _refuse_labels
        if bias and language_model.post_process:
            language_model.output_layer.add_bias()
    return model
