"""The classes and functions that a checkpoint's pickles may name."""

from __future__ import annotations

import re
from collections.abc import Iterable


def _names(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


# What torch's own `weights_only` loader builds.
_TORCH_DEFAULTS = re.compile(
    r"torch\.(Size|Tensor|device|[A-Za-z0-9]+Storage|storage\.(Unt|T)ypedStorage|serialization\._get_layout"
    r"|bool|b?float\d+\w*|u?int\d+|complex\d+|_utils\._rebuild_(tensor|tensor_v2|tensor_v3|parameter))"
    r"|collections\.(OrderedDict|Counter)|_codecs\.encode|(builtins|__builtin__)\.(set|bytearray|complex)"
)

# What torch and Megatron put in `.metadata`.
_INDEX = re.compile(
    r"torch\.distributed\.checkpoint\.(filesystem\._Storage(Info|Prefix)"
    r"|metadata\.(Metadata(Index)?|StorageMeta|TensorProperties|(Tensor|Chunk|Bytes)StorageMetadata)"
    r"|metadata\._?MEM_FORMAT_ENCODING|planner\.(SavePlan|WriteItem(Type)?|(Tensor|BytesIO)WriteData))"
    r"|torch\.distributed\._shard\.(sharded_tensor\.)?metadata\.(TensorProperties|_?MEM_FORMAT_ENCODING)"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.MCore(Metadata|SavePlan)"
    r"|multistorageclient\.pathlib\.MultiStoragePath"
)

# Megatron's own types, by the series that introduced them.
INTRODUCED = {
    **dict.fromkeys(_names("megatron.core.rerun_state_machine", "RerunDiagnostic RerunMode RerunState"), (0, 11)),
    **dict.fromkeys(_names("megatron.core.transformer.enums", "AttnBackend AttnMaskType ModelType"), (0, 11)),
    "megatron.core.enums.ModelType": (0, 11),
    "megatron.core.optimizer.optimizer_config.OptimizerConfig": (0, 11),
    "megatron.core.enums.Fp8Recipe": (0, 12),
    "megatron.core.enums.Fp4Recipe": (0, 15),
    "megatron.core.transformer.enums.CudaGraphScope": (0, 16),
    **dict.fromkeys(_names("megatron.core.transformer.enums", "CudaGraphModule InferenceCudaGraphScope"), (0, 18)),
}

# Values, enumerations, and the optimizer classes that CPU offloading keeps in its parameter groups.
# Building one of these does nothing outside the object.
HARMLESS = frozenset(
    {
        *INTRODUCED,
        *("argparse.Namespace", "types.SimpleNamespace", "signal.Signals", "_io.BytesIO", "datetime.timedelta"),
        *_names("builtins", "frozenset range slice"),
        *_names("__builtin__", "frozenset xrange slice"),
        *_names("pathlib", "PosixPath PurePosixPath"),
        *_names("pathlib._local", "PosixPath PurePosixPath"),
        *_names("numpy", "dtype ndarray"),
        *_names("numpy.core.multiarray", "_reconstruct scalar"),
        *_names("numpy._core.multiarray", "_reconstruct scalar"),
        *("torch.optim.adam.Adam", "torch.optim.adamw.AdamW", "torch.optim.sgd.SGD"),
        *_names("transformer_engine.pytorch.optimizers", "fused_adam.FusedAdam fused_sgd.FusedSGD"),
        *_names("apex.optimizers", "fused_adam.FusedAdam fused_sgd.FusedSGD"),
    }
)


def beyond_torch(names: Iterable[str]) -> list[str]:
    """The names that `torch.load(weights_only=True)` has to be told about."""
    return sorted(name for name in names if not _TORCH_DEFAULTS.fullmatch(name))


def unlisted(names: Iterable[str]) -> list[str]:
    return [name for name in beyond_torch(names) if name not in HARMLESS and not _INDEX.fullmatch(name)]
