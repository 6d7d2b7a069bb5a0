"""`TransformerConfig`, its base and its subclasses gain and lose fields in every release.

Each release takes every other release's fields by keyword, at the value that asks for what it does anyway, and refuses
other values. `moe_router_padding_for_quantization` and `moe_flex_dispatcher_num_sms` set their older counterparts,
and `disable_bf16_reduced_precision_matmul` works on 0.11. A config that was given such a field keeps it through
`dataclasses.replace`, `asdict` and pickling. `dataclasses.fields(TransformerConfig)` and `hasattr` on the class do not
show it, so a framework that looks there still learns what the release really has.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Patch, refuse
from mcompat.engine.fields import Field
from mcompat.patches.config import neutral_values
from mcompat.patches.config.neutral_fields import accept, keywords

BASE = "megatron.core.model_parallel_config:ModelParallelConfig"
CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
MLA = "megatron.core.transformer.transformer_config:MLATransformerConfig"
TABLES = {BASE: neutral_values.MODEL_PARALLEL, CONFIG: neutral_values.TRANSFORMER, MLA: neutral_values.MLA}


def accumulate_in_full_precision(config: Any, wanted: bool) -> None:
    if wanted and config.bf16:
        import torch

        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def set_backend_sms(config: Any, count: int | None) -> None:
    if count is None:
        return
    name = f"moe_{getattr(config, 'moe_flex_dispatcher_backend', 'deepep')}_num_sms"
    if name not in type(config).__dataclass_fields__:
        refuse(f"moe_flex_dispatcher_num_sms={count!r}", since="0.13", why="its dispatcher has no such setting")
    setattr(config, name, count)


HONOURED = (
    Field("disable_bf16_reduced_precision_matmul", False, then=accumulate_in_full_precision),
    Field("moe_flex_dispatcher_num_sms", None, then=set_backend_sms),
    Field("moe_router_padding_for_quantization", False, same_as="moe_router_padding_for_fp8", readable=True),
)
READABLE = (
    "async_tensor_model_parallel_allreduce",
    "init_model_with_meta_device",
    "moe_extended_tp",
    "moe_use_legacy_grouped_gemm",
    "mtp_loss_scaling_factor",
    "mtp_num_layers",
    "overlap_moe_expert_parallel_comm",
    "pipeline_model_parallel_layout",
)

PATCH = Patch(
    id="transformer-config-fields",
    symptom="TypeError: TransformerConfig.__init__() got an unexpected keyword argument 'mtp_num_layers'",
    when={"megatron-core": ">=0.11"},
    actions=[
        accept(BASE, TABLES[BASE], readable=READABLE),
        accept(CONFIG, TABLES[CONFIG], *HONOURED, readable=READABLE),
        accept(MLA, TABLES[MLA]),
    ],
    covers=[
        *keywords(TABLES, inert=True),
        *(f"{CONFIG}({field.name})" for field in HONOURED),
        *(f"{CONFIG}.{name}" for name in READABLE),
    ],
    refuses=keywords(TABLES, inert=False),
)
