"""Changes to a framework's own modules, for what no change to Megatron or torch can reach."""

FILES = (
    "cpu_device",
    "optional_imports",
    "te_imports",
    "lora_without_te",
    "verl_on_bridge",
    "slime",
)
