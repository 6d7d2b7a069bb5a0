"""megatron-bridge's Qwen-VL models pass over, or misread, arguments that later releases honour.

- On 0.2, Qwen2.5-VL drops `packed_seq_params`, so the sequences of a packed batch see each other.
- Before 0.4, positions are counted from Megatron's causal mask as if it marked the padding.
- On 0.3, Qwen3-VL takes no notice of context parallelism. That is refused.
- On 0.4, Qwen3-VL packs a batch by a mask of integers, its own default among them, as if they were indices. Every token
  becomes its row's second.
- Before 0.5, Qwen3-VL drops `runtime_gather_output`, and returns a part of the vocabulary.
- Before 0.6, `vision_dp_when_cp` gives the tower only the gradient of its own rank's tokens. While the tower trains,
  every rank now runs it on all images.
- Before 0.6, an unpacked batch under context parallelism raises once Qwen3-VL has had a packed one.
- Before 0.8, Qwen3-VL cannot pack a sequence that ends before a context-parallel rank's first chunk does.

It can go when 0.8 is the oldest release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from mcompat.engine import Action, Function, Patch, corrected, has_parameter, mentions, not_, signature_of, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument
from mcompat.patches.bridges._targets import MODELS, megatron_bridge
from mcompat.patches.bridges._whole_batches import refusing_context_parallelism

_QWEN3 = f"{MODELS}.qwen_vl.modelling_qwen3_vl.model"


def _without_causal_mask(count_positions: Function, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
    mask = attention_mask
    is_square = mask is not None and mask.dim() == 4 and mask.shape[-1] == mask.shape[-2] > 1
    # Megatron's is True over the future. transformers' is False there, or is no boolean.
    if is_square and mask.element_size() == 1 and mask[..., 0, 1:].all() and not mask.all():
        corrected(PATCH.id, "positions would be counted from the causal mask")
        mask = None
    return count_positions(*args, attention_mask=mask, **kwargs)


def for_qwen2_5(original: Function) -> Function:
    packings = Argument(original, "packed_seq_params")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = self.language_model.forward
        if (packing := packings.get((self, *args), kwargs)) is not None:
            corrected(PATCH.id, "the sequences of a packed batch would see each other")
            inner = partial(inner, packed_seq_params=packing)
        with (
            attribute(self, "get_rope_index", partial(_without_causal_mask, self.get_rope_index)),
            attribute(self.language_model, "forward", inner),
        ):
            return original(self, *args, **kwargs)

    return forward


def ignore_causal_mask(original: Function) -> Function:
    def get_rope_index(*args: Any, **kwargs: Any) -> Any:
        return _without_causal_mask(original, *args, **kwargs) if len(args) < 8 else original(*args, **kwargs)

    return get_rope_index


def gather_output(original: Function) -> Function:
    signature, gathers = signature_of(original), Argument(original, "runtime_gather_output")

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not gathers.get(args, kwargs) or args[0].config.tensor_model_parallel_size == 1:
            return original(*args, **kwargs)
        corrected(PATCH.id, "runtime_gather_output would be ignored")
        call = signature.bind(*args, **kwargs)
        extra = call.arguments.get("extra_block_kwargs") or {}  # spread into the call of the language model
        call.arguments["extra_block_kwargs"] = {**extra, "runtime_gather_output": True}
        return original(*call.args, **call.kwargs)

    return forward


def train_on_all_images(original: Function) -> Function:
    import torch

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        divides = self.config.vision_dp_when_cp and self.config.context_parallel_size > 1 and self.pre_process
        tower = self.vision_model if divides and torch.is_grad_enabled() else None
        if tower is None or not any(parameter.requires_grad for parameter in tower.parameters()):
            return original(self, *args, **kwargs)
        corrected(PATCH.id, "with vision_dp_when_cp the tower would miss the other ranks' gradients")
        with attribute(self.config, "vision_dp_when_cp", False):
            return original(self, *args, **kwargs)

    return forward


def forget_the_packing(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.language_model is not None:
            self.language_model.rotary_pos_emb.is_thd_format = False
        return original(self, *args, **kwargs)

    return forward


def read_mask_as_flags(original: Function) -> Function:
    import torch

    def preprocess_packed_seqs(input_ids: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if attention_mask.dtype not in (torch.bool, torch.uint8):
            corrected(PATCH.id, "a mask of integers would be read as indices")
        return original(input_ids, attention_mask.bool(), *args, **kwargs)

    return preprocess_packed_seqs


def pad_short_sequences(original: Function) -> Function:
    import torch

    def preprocess_packed_seqs(
        input_ids: Any, attention_mask: Any, pre_process: bool = True, pg_collection: Any = None
    ) -> Any:
        from megatron.core import parallel_state as state

        cp = pg_collection.cp.size() if pg_collection else state.get_context_parallel_world_size()
        if pre_process and cp > 1:
            tp = pg_collection.tp.size() if pg_collection else state.get_tensor_model_parallel_world_size()
            lengths, unit = attention_mask.bool().sum(-1, keepdim=True), 2 * cp * tp
            if (2 * lengths < unit).any():  # the zeros that it would pad with, as tokens
                zeros = input_ids.new_zeros(len(input_ids), unit, *input_ids.shape[2:])
                padding = torch.arange(unit, device=lengths.device) < -lengths % unit
                input_ids = torch.cat([input_ids, zeros], 1)
                attention_mask = torch.cat([attention_mask.bool(), padding], 1)
        return original(input_ids, attention_mask, pre_process, pg_collection)

    return preprocess_packed_seqs


def _wrap(target: str, make: Function, confirm: Any, range_: str) -> Action:
    return wrap(target, make, confirm=confirm, when=megatron_bridge(range_))


_FORWARD = f"{_QWEN3}:Qwen3VLModel.forward"

PATCH = Patch(
    id="megatron-bridge-qwen-vl-arguments",
    symptom="Wrong logits for Qwen-VL with a packed batch, or with Megatron's causal mask",
    when=megatron_bridge("<0.8"),
    kind="correction",
    actions=[
        _wrap(
            f"{MODELS}.qwen_vl.modeling_qwen25_vl:Qwen25VLModel.forward",
            for_qwen2_5,
            mentions("get_rope_index"),
            "<0.3",
        ),
        _wrap(f"{_QWEN3}:get_rope_index", ignore_causal_mask, has_parameter("attention_mask"), ">=0.3,<0.4"),
        wrap(
            _FORWARD,
            refusing_context_parallelism("Qwen3-VL", "megatron-bridge", since="0.4"),
            needed=not_(mentions("cp_size")),
            when=megatron_bridge("==0.3.*"),
        ),
        _wrap(_FORWARD, gather_output, has_parameter("runtime_gather_output"), ">=0.3,<0.5"),
        _wrap(_FORWARD, train_on_all_images, mentions("vision_dp_when_cp"), ">=0.4,<0.6"),
        _wrap(_FORWARD, forget_the_packing, mentions("is_thd_format"), ">=0.4,<0.6"),
        _wrap(f"{_QWEN3}:preprocess_packed_seqs", pad_short_sequences, has_parameter("pg_collection"), ">=0.4"),
        _wrap(f"{_QWEN3}:preprocess_packed_seqs", read_mask_as_flags, has_parameter("attention_mask"), "==0.4.*"),
    ],
)
