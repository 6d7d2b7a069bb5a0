"""The vocabulary of a patch file. The engine knows nothing of Megatron's API."""

from mcompat.engine.actions import add, alias, around_import, custom, replace, wrap
from mcompat.engine.journal import Journal
from mcompat.engine.modules import alias_module, provide_module
from mcompat.engine.notices import corrected, warn_once
from mcompat.engine.patch import Action, Function, Patch
from mcompat.engine.probes import (
    all_of,
    always,
    has_parameter,
    imports,
    lacks_parameter,
    mentions,
    not_,
    package_absent,
)
from mcompat.engine.refusal import refuse
from mcompat.engine.signatures import signature_of

__all__ = [
    "Action",
    "Function",
    "Journal",
    "Patch",
    "add",
    "alias",
    "alias_module",
    "all_of",
    "always",
    "around_import",
    "corrected",
    "custom",
    "has_parameter",
    "imports",
    "lacks_parameter",
    "mentions",
    "not_",
    "package_absent",
    "provide_module",
    "refuse",
    "replace",
    "signature_of",
    "warn_once",
    "wrap",
]
