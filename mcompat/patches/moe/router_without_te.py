"""From 0.13 to 0.16 the MoE router tests `te_general_gemm`, a name that is defined only if TransformerEngine imports.

The patch defines it as None, as 0.17 does, and the router takes its own torch path.
"""

from mcompat.engine import Patch, add

PATCH = Patch(
    id="moe-router-without-te",
    symptom="NameError: name 'te_general_gemm' is not defined",
    when={"megatron-core": ">=0.13,<0.17"},
    actions=[add("megatron.core.transformer.moe.moe_utils:te_general_gemm", lambda: None)],
)
