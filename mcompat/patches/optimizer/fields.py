"""`OptimizerConfig` gains and loses fields, and 0.18 renames `muon_use_nesterov` to `muon_nesterov`.

Either name of that field works wherever Muon does, from 0.16. Any other release's field is taken at the value that
asks for what this release does anyway, and refused otherwise; it stays out of `dataclasses.fields(OptimizerConfig)`.
"""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.patches.config.neutral_fields import accept, keywords, renamed
from mcompat.patches.config.neutral_values import OPTIMIZER

CONFIG = "megatron.core.optimizer.optimizer_config:OptimizerConfig"

PATCH = Patch(
    id="optimizer-config-fields",
    symptom="TypeError: OptimizerConfig.__init__() got an unexpected keyword argument 'muon_nesterov'",
    when={"megatron-core": ">=0.11"},
    actions=[accept(CONFIG, OPTIMIZER, *renamed("muon_use_nesterov", "muon_nesterov", False))],
    covers=keywords({CONFIG: OPTIMIZER}, inert=True),
    refuses=keywords({CONFIG: OPTIMIZER}, inert=False),
)
