"""mbridge stops at the first parameter that it cannot map or find, on one rank, with the model half loaded.

Loads and exports now skip the value head and the parameters named to `mcompat.declare_unmapped`. Any other parameter
with no mapping, and any missing weight that `mcompat.allow_partial_load` does not allow, raises one error on every
rank before a weight is touched. So does a weight in a loaded layer that no parameter takes, which mbridge passes over
without a word.

It can go when mbridge can skip parameters by name.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE


def check_load(original: Function) -> Function:
    def load_weights(self: Any, models: Any, weights_path: str, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.mbridge_weights import convertible

        return original(self, convertible(self, models, weights_path), weights_path, *args, **kwargs)

    return load_weights


def check_export(original: Function) -> Function:
    def export_weights(self: Any, models: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.mbridge_weights import convertible

        yield from original(self, convertible(self, models), *args, **kwargs)

    return export_weights


PATCH = Patch(
    id="mbridge-strict-loading",
    symptom="IndexError: list index out of range, in _weight_name_mapping_other",
    when=MBRIDGE,
    kind="correction",
    actions=[
        wrap(f"{BRIDGE}.load_weights", check_load, confirm=mentions("_weight_name_mapping_mcore_to_hf")),
        wrap(f"{BRIDGE}.export_weights", check_export, confirm=mentions("_weight_to_hf_format")),
    ],
)
