"""A field of another release that is assigned after construction, as in `config.no_rope_freq = 4`, does nothing.

It is checked when the model, its DDP wrapper or its optimizer is built. A field that changes what the model computes is
refused, as in the constructor. Any other gets a warning, and so does that one in a model with layers that are not
Megatron's, which may read it. A value that asks for what the release does anyway passes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, warn_once, wrap
from mcompat.errors import UnsupportedError
from mcompat.patches.attention._shared import Argument
from mcompat.patches.config import neutral_values
from mcompat.patches.config.neutral_fields import only
from mcompat.patches.config.neutral_values import Inert, OneOf, Table

ID = "assigned-fields"
_CHANGE_THE_MODEL = {
    "activation_func_clamp_value",
    "attention_output_gate",
    "attn_logit_softcapping",
    "glu_linear_offset",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "mtp_detach_heads",
    "mtp_use_repeated_layer",
    "no_rope_freq",
    "softmax_type",
    "use_mup",
}
# mcompat supplies these to a config that is built with them.
_SUPPLIED: Table = {
    ("0.12", None): {"moe_router_dtype": None, "recompute_modules": OneOf([None, ["core_attn"]])},
    ("0.14", None): {"embedding_init_method": None, "embedding_init_method_std": None},
    ("0.16", None): {"moe_shared_expert_gate": False},
}
_OWN_LAYERS = ("megatron.core.", "torch.", "transformer_engine.", "apex.", "mcompat.")


def _ignored(config: Any, *tables: Table) -> Iterator[tuple[str, str]]:
    """Each field that was assigned and cannot be honoured, and the sentence that says so."""
    assigned = getattr(config, "__dict__", {}).keys() - getattr(config, "__dataclass_fields__", {}).keys()
    for (since, until), entries in (section for table in tables for section in table.items()):
        for name in sorted(assigned & entries.keys()):
            if not isinstance(entry := entries[name], Inert):
                try:
                    only(name, entry.values if isinstance(entry, OneOf) else [entry], since, until)(vars(config)[name])
                except UnsupportedError as error:
                    yield name, f"{error} It was assigned to the config after construction, and Megatron ignores it."


def check_model(original: Function) -> Function:
    tables = neutral_values.MODEL_PARALLEL, neutral_values.TRANSFORMER, neutral_values.MLA, _SUPPLIED

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for name, message in _ignored(self.config, *tables):
            if name in _CHANGE_THE_MODEL and all(type(m).__module__.startswith(_OWN_LAYERS) for m in self.modules()):
                raise UnsupportedError(f"{message} If your own code reads it, set MCOMPAT_DISABLE={ID}.")
            warn_once(f"mcompat: {message}")

    return __init__


def checking(argument: str, table: Table) -> Function:
    def make(original: Function) -> Function:
        configuration = Argument(original, argument)

        def function(*args: Any, **kwargs: Any) -> Any:
            for _, message in _ignored(configuration.get(args, kwargs), table):
                warn_once(f"mcompat: {message}")
            return original(*args, **kwargs)

        return function

    return make


PATCH = Patch(
    id=ID,
    symptom="config.no_rope_freq = 4 changes nothing, and there is no message",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
            check_model,
            needed=has_parameter("config"),
        ),
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            checking("ddp_config", neutral_values.DDP),
            needed=has_parameter("ddp_config"),
        ),
        wrap(
            "megatron.core.optimizer:get_megatron_optimizer",
            checking("config", neutral_values.OPTIMIZER),
            needed=has_parameter("config"),
        ),
    ],
)
