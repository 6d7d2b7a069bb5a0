"""A layer spec's experts are `functools.partial` objects from 0.17, and its MLP from 0.18; they were `ModuleSpec`s.

Code that edits a spec through `.submodules`, `.params` or `.module` fails on them, or is ignored. The spec functions
return a subclass of `partial` that has the three attributes and honours changes to them. It is still not a
`ModuleSpec` to `isinstance`; `mcompat.versions.has("mlp-spec-is-partial")` tells which kind a release makes.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

MLP = "megatron.core.models.gpt.gpt_layer_specs:get_mlp_module_spec_for_backend"
MOE = "megatron.core.models.gpt.moe_module_specs:get_moe_module_spec_for_backend"


def make_editable(original: Function) -> Function:
    from mcompat.patches.layers.impl.partial_spec import editable

    def get_spec(*args: Any, **kwargs: Any) -> Any:
        return editable(original(*args, **kwargs))

    return get_spec


PATCH = Patch(
    id="partial-specs",
    symptom="AttributeError: 'functools.partial' object has no attribute 'submodules'",
    when={"megatron-core": ">=0.17"},
    actions=[wrap(target, make_editable, needed=mentions("partial")) for target in (MOE, MLP)],
)
