"""The bridges import TransformerEngine and modelopt at module level, for features that most models never use.

Where one is absent, those few modules get stand-ins that only they can see. Megatron still finds both
packages absent, and using a stand-in raises an error that names the package. The same goes for triton, which
megatron-bridge reaches through Megatron's Mamba layers.

It can go when the bridges guard these imports.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from mcompat.engine import Action, Patch, around_import, imports, package_absent
from mcompat.engine.patch import Probe
from mcompat.patches.bridges._targets import MBRIDGE, MEGATRON_BRIDGE, MODELS, megatron_bridge, without_te
from mcompat.versions.locate import find_spec

_MAMBA_KERNELS = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"
_OPTIONAL = (
    "transformer_engine",
    "modelopt",
    "triton",
    "megatron.core.post_training.modelopt",
    "megatron.core.extensions.transformer_engine",
)


def imports_any(module: object) -> bool:
    return any(imports(package)(module) for package in _OPTIONAL)


def stand_ins(module: str, when: dict[str, str] | None = None, needed: Probe = without_te) -> Action:
    def context() -> AbstractContextManager[None]:
        from mcompat.patches.bridges.impl.stand_ins import importing

        return importing(module)

    return around_import(module, context, needed=needed, confirm=imports_any, when=when)


def stand_in_for(packages: str, module: str, when: dict[str, str] | None = None) -> Action:
    """For these space-separated packages alone: the module may guard its import of others."""
    roots = packages.split()

    def context() -> AbstractContextManager[None]:
        from mcompat.patches.bridges.impl.stand_ins import importing

        return importing(module, {root: root for root in roots})

    def lacks_one(empty: object) -> bool:
        return any(imports(root)(empty) and find_spec(root) is None for root in roots)

    return around_import(module, context, needed=lacks_one, when=when)


PATCHES = (
    Patch(
        id="mbridge-optional-imports",
        symptom="ModuleNotFoundError: No module named 'transformer_engine'",
        when={**MBRIDGE, "megatron-core": "<0.13"},
        actions=[
            stand_ins("mbridge.models.gemma3.projector"),
            stand_ins("mbridge.models.internvl3.transformer_layer"),
        ],
    ),
    Patch(
        id="megatron-bridge-optional-imports",
        symptom="ModuleNotFoundError: No module named 'transformer_engine'",
        when=MEGATRON_BRIDGE,
        actions=[
            stand_ins(_MAMBA_KERNELS, {"megatron-core": ">=0.16"}, package_absent("triton")),
            stand_ins("megatron.bridge.peft.lora_layers"),
            stand_ins("megatron.bridge.peft.lora", megatron_bridge("<0.6")),
            stand_ins(f"{MODELS}.gpt_provider", megatron_bridge("<0.3")),
            stand_ins(f"{MODELS}.conversion.auto_bridge", megatron_bridge(">=0.4,<0.6"), package_absent("modelopt")),
            stand_ins(f"{MODELS}.muse_glimmer.modeling_muse_glimmer", megatron_bridge(">=0.8")),
            stand_ins(f"{MODELS}.beam.modeling_beam", megatron_bridge(">=0.8")),
        ],
    ),
)
