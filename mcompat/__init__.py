"""Version-gated patches that let one Megatron stack run on many megatron-core releases.

`import mcompat.auto` turns them on. The names here load on first use, to keep that import cheap.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing `typing` alone would take most of the start-up budget
if TYPE_CHECKING:
    from mcompat._api import apply as apply
    from mcompat._api import revert as revert
    from mcompat._api import status as status
    from mcompat.engine.status import PatchStatus as PatchStatus
    from mcompat.errors import MCompatError as MCompatError
    from mcompat.errors import MCompatWarning as MCompatWarning
    from mcompat.errors import PatchError as PatchError
    from mcompat.errors import UnsupportedError as UnsupportedError
    from mcompat.errors import UsageError as UsageError
    from mcompat.ranks import check_ranks as check_ranks
    from mcompat.value_head.files import load_value_head as load_value_head
    from mcompat.value_head.files import save_value_head as save_value_head
    from mcompat.value_head.head import attach_value_head as attach_value_head
    from mcompat.weights import allow_config_mismatch as allow_config_mismatch
    from mcompat.weights import allow_partial_load as allow_partial_load
    from mcompat.weights import declare_unmapped as declare_unmapped

_HOMES = {
    "apply": "mcompat._api",
    "revert": "mcompat._api",
    "status": "mcompat._api",
    "attach_value_head": "mcompat.value_head.head",
    "save_value_head": "mcompat.value_head.files",
    "load_value_head": "mcompat.value_head.files",
    "check_ranks": "mcompat.ranks",
    "declare_unmapped": "mcompat.weights",
    "allow_partial_load": "mcompat.weights",
    "allow_config_mismatch": "mcompat.weights",
    "PatchStatus": "mcompat.engine.status",
    "MCompatError": "mcompat.errors",
    "MCompatWarning": "mcompat.errors",
    "PatchError": "mcompat.errors",
    "UnsupportedError": "mcompat.errors",
    "UsageError": "mcompat.errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name == "rollout":
        return __import__("mcompat.rollout", fromlist=["__all__"])
    if name not in _HOMES:
        raise AttributeError(f"module 'mcompat' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
