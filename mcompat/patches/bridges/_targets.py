"""Names that this folder's patches share."""

from mcompat.engine import package_absent

MBRIDGE = {"mbridge": ""}
MEGATRON_BRIDGE = {"megatron-bridge": ""}

BRIDGE = "mbridge.core.bridge:Bridge"
LLM_BRIDGE = "mbridge.core.llm_bridge:LLMBridge"

MODELS = "megatron.bridge.models"
AUTO_BRIDGE = f"{MODELS}.conversion.auto_bridge:AutoBridge"
MODEL_BRIDGE = f"{MODELS}.conversion.model_bridge:MegatronModelBridge"

without_te = package_absent("transformer-engine")


def megatron_bridge(range_: str) -> dict[str, str]:
    return {"megatron-bridge": range_}
