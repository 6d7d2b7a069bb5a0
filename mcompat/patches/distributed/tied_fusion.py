"""With `gradient_accumulation_fusion`, a tied embedding may lose the gradient of one of its two uses.

Once a layer has added a weight's gradient to the buffer itself, DDP drops what autograd brings for that weight, unless
it is marked `zero_out_wgrad`. Megatron marks it only without pipelining. But a last stage that does multi-token
prediction also both looks tokens up in it and projects with it. The patch marks the weight where just one of the two
fuses: the output layer up to 0.19, with apex, and the lookup from 0.20, without it. apex itself has not been run; the
test has torch compute its product. A first stage that is also the last, as T5's decoder may be, is marked too; that has
not been run.

It can go when Megatron marks the weight on every stage that uses it twice.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches._declare import on

_ID = "tied-fused-gradient"
_MODULE = "megatron.core.models.common.language_module.language_module"


def _uses_twice(model: Any) -> bool:
    looks_up = model.pre_process or getattr(model, "mtp_process", False)
    return bool(model.share_embeddings_and_output_weights and model.post_process and looks_up)


def _just_one_fuses(model: Any) -> bool:
    lookup_fuses = any(
        hasattr(part, "_fuse_wgrad_accumulation") and not part.deterministic_mode for part in model.modules()
    )
    output_layer = getattr(model, "output_layer", None)  # T5's lies deeper
    return lookup_fuses != getattr(output_layer, "gradient_accumulation_fusion", True)


def keep_both_gradients(original: Function) -> Function:
    def setup_embeddings_and_output_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if self.config.gradient_accumulation_fusion and _uses_twice(self):
            weight = self.shared_embedding_or_output_weight()
            if not getattr(weight, "zero_out_wgrad", False) and _just_one_fuses(self):
                corrected(_ID, "the tied embedding would lose a part of its gradient")
                weight.zero_out_wgrad = True
        return result

    return setup_embeddings_and_output_layer


PATCH = Patch(
    id=_ID,
    symptom="Under pipelining, gradient_accumulation_fusion changes a tied embedding's gradient",
    when=on(">=0.11"),
    kind="correction",
    actions=[
        wrap(
            f"{_MODULE}:LanguageModule.setup_embeddings_and_output_layer",
            keep_both_gradients,
            needed=mentions("zero_out_wgrad"),
        )
    ],
)
