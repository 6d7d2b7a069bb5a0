"""`DistributedDataParallelConfig` gains and loses fields, most of them for FSDP.

Any other release's field is taken at the value that asks for what this release does anyway, and refused otherwise; it
stays out of `dataclasses.fields` of the class. Both names of `keep_fp8_transpose_cache` work from 0.12.
"""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.patches.config.neutral_fields import accept, keywords, renamed
from mcompat.patches.config.neutral_values import DDP

CONFIG = "megatron.core.distributed.distributed_data_parallel_config:DistributedDataParallelConfig"
CACHE = renamed("keep_fp8_transpose_cache_when_using_custom_fsdp", "keep_fp8_transpose_cache", False)
READABLE = ("use_custom_fsdp", "use_megatron_fsdp")

PATCH = Patch(
    id="ddp-config-fields",
    symptom="TypeError: DistributedDataParallelConfig.__init__() got an unexpected keyword argument 'use_custom_fsdp'",
    when={"megatron-core": ">=0.11"},
    actions=[accept(CONFIG, DDP, *CACHE, readable=READABLE)],
    covers=[
        *keywords({CONFIG: DDP}, inert=True),
        *(f"{CONFIG}.{name}" for name in READABLE),
    ],
    refuses=keywords({CONFIG: DDP}, inert=False),
)
