"""Names that this folder's patches share."""

from mcompat import _settings
from mcompat.engine import all_of, package_absent
from mcompat.engine.probes import Condition

MBRIDGE = {"mbridge": ""}
MEGATRON_BRIDGE = {"megatron-bridge": ""}

BRIDGE = "mbridge.core.bridge:Bridge"
LLM_BRIDGE = "mbridge.core.llm_bridge:LLMBridge"

MODELS = "megatron.bridge.models"
AUTO_BRIDGE = f"{MODELS}.conversion.auto_bridge:AutoBridge"
MODEL_BRIDGE = f"{MODELS}.conversion.model_bridge:MegatronModelBridge"

without_te = package_absent("transformer-engine")
# The CPU device has the torch backend too, but there a bridge's models keep the names that they had without it.
on_local_layers = all_of(without_te, Condition(lambda _: _settings.read("MCOMPAT_BACKEND") is None))


def megatron_bridge(range_: str) -> dict[str, str]:
    return {"megatron-bridge": range_}
