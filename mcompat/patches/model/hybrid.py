"""0.18 renamed the Mamba model, its stack and their specs to "hybrid", and kept the old names.

Where the old ones can be imported, the new names now exist before it too,
 as the same objects, and the model takes `hybrid_stack_spec` and
`hybrid_layer_pattern`. Up to 0.16 a pattern with pipeline stages (`|`) or prediction layers (`/`) is refused, and the
functions that parse one stay absent. Positional arguments past the fourth are not translated.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, lacks_parameter, provide_module, refuse, signature_of, wrap
from mcompat.errors import UsageError
from mcompat.patches._declare import on
from mcompat.versions import installed, matches

_HYBRID, _SSM, _MAMBA = (f"megatron.core.{name}" for name in ("models.hybrid", "ssm", "models.mamba"))
_MODEL = f"{_MAMBA}.mamba_model:MambaModel"
_PATTERNS = "parse_hybrid_pattern select_pipeline_segment get_hybrid_total_layer_count get_hybrid_layer_counts"


def _allocation(names: str) -> dict[str, str]:
    return {name: f"{_SSM}.mamba_hybrid_layer_allocation:{name}" for name in names.split()}


def _specs(*names: str) -> dict[str, str]:
    return {f"hybrid_{name}": f"{_MAMBA}.mamba_layer_specs:mamba_{name}" for name in names}


# Each module's names, and the releases for which they hold.
_MODULES = [
    ("hybrid_model", {"HybridModel": _MODEL}, ""),
    ("hybrid_block", {f"Hybrid{name}": f"{_SSM}.mamba_block:Mamba{name}" for name in ("Stack", "StackSubmodules")}, ""),
    ("hybrid_layer_specs", _specs("stack_spec"), "<0.17"),
    ("hybrid_layer_specs", _specs("stack_spec", "inference_stack_spec"), ">=0.17"),
    ("hybrid_layer_allocation", _allocation("Symbols"), "<0.17"),
    ("hybrid_layer_allocation", _allocation(f"Symbols {_PATTERNS}"), ">=0.17"),
]


def _importable(_: object) -> bool:
    """Else they stay absent: a framework's guard expects an error that names them, and not one about a package."""
    return bool(installed("triton") and (matches(">=0.13") or installed("mamba-ssm")))


def accept_new_names(original: Function) -> Function:
    old_names = {"hybrid_stack_spec": "mamba_stack_spec", "hybrid_layer_pattern": "hybrid_override_pattern"}
    old_names = {new: old for new, old in old_names.items() if new not in signature_of(original).parameters}

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for new, old in old_names.items():
            if (value := kwargs.pop(new, None)) is None:
                continue
            if kwargs.get(old) is not None:
                raise UsageError(f"{new} and {old} are two names for one argument; pass one")
            if isinstance(value, str) and not {"|", "/"}.isdisjoint(value):
                refuse(f"{new}={value!r}", since="0.17", why="it knows neither stages nor prediction layers there")
            kwargs[old] = value
        if "hybrid_layer_pattern" in old_names and kwargs.pop("vp_stage", None) is not None:
            refuse("Interleaved pipelining with the hybrid model", since="0.17")
        original(self, *args, **kwargs)
        for new, old in old_names.items():
            setattr(self, new, getattr(self, old))

    return __init__


PATCH = Patch(
    id="hybrid-model-names",
    symptom="ModuleNotFoundError: No module named 'megatron.core.models.hybrid'",
    when=on(">=0.11,<0.18"),
    actions=[
        provide_module(_HYBRID, {}, needed=_importable),
        *(
            provide_module(
                f"{_HYBRID}.{module}", names, needed=_importable, when=on(releases), after="megatron.core.models"
            )
            for module, names, releases in _MODULES
        ),
        wrap(f"{_MODEL}.__init__", accept_new_names, needed=all_of(_importable, lacks_parameter("hybrid_stack_spec"))),
    ],
)
