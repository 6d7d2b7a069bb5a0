"""Inference engines that only changed their names."""

from mcompat.engine import Patch, alias, provide_module
from mcompat.patches._declare import on

_ENGINES = "megatron.core.inference.engines"
_CONTROLLERS = "megatron.core.inference.text_generation_controllers"
_CONTROLLER = f"{_CONTROLLERS}.text_generation_controller:TextGenerationController"

PATCHES = [
    Patch(
        id="static-engine-name",
        symptom="ImportError: cannot import name 'StaticInferenceEngine' from 'megatron.core.inference.engines'",
        doc="""0.12 renamed `MCoreEngine` to `StaticInferenceEngine`. The new name means the old class.""",
        when=on(">=0.11,<0.12"),
        actions=[
            alias(f"{_ENGINES}:StaticInferenceEngine", f"{_ENGINES}.mcore_engine:MCoreEngine"),
            alias(f"{_ENGINES}:AbstractEngine", f"{_ENGINES}.abstract_engine:AbstractEngine"),
            provide_module(
                f"{_ENGINES}.static_engine", {"StaticInferenceEngine": f"{_ENGINES}.mcore_engine:MCoreEngine"}
            ),
        ],
    ),
    Patch(
        id="simple-controller-name",
        symptom=f"ModuleNotFoundError: No module named '{_CONTROLLERS}.simple_text_generation_controller'",
        doc="""0.17 removed `SimpleTextGenerationController`, another name of `TextGenerationController`. It can go
        when programs use that one.""",
        when=on(">=0.17"),
        actions=[
            provide_module(
                f"{_CONTROLLERS}.simple_text_generation_controller",
                {"SimpleTextGenerationController": _CONTROLLER},
            )
        ],
    ),
]
