"""From 0.14, `common.pt` is read with `weights_only`, which rejects values that older checkpoints hold.

Among them are arrays pickled by numpy 1 when numpy 2 is installed, numpy scalars, and the optimizer classes that CPU
offloading keeps in its parameter groups. When a file is rejected, the patch reads it again with a fixed list of
harmless types allowed. `weights_only` stays on, and torch's allow-list is the same afterwards.

The arguments that Megatron-LM saves from 0.16 can hold enums for CUDA graphs. On a release that lacks one, it is read
as text. It can go when Megatron's own list holds these types.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap


def allow_harmless_types(original: Function) -> Function:
    signature = signature_of(original)

    def load_common(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (pickle.UnpicklingError, AttributeError) as error:
            path = Path(signature.bind(*args, **kwargs).arguments["checkpoint_dir"], "common.pt")
            lacks_enum = isinstance(error, AttributeError)  # up to 0.13, which reads it without `weights_only`
            if not path.is_file() or (lacks_enum and "CudaGraph" not in str(error)):
                raise
        import torch

        from mcompat.distcp.archive import Extent
        from mcompat.patches.checkpoint.impl.common_state import allowing_harmless_types

        with allowing_harmless_types(Extent.whole(path)):
            return torch.load(path, map_location="cpu", weights_only=True) if lacks_enum else original(*args, **kwargs)

    return load_common


_MODULE = "megatron.core.dist_checkpointing.strategies.common"

PATCH = Patch(
    id="checkpoint-harmless-types",
    symptom="UnpicklingError: Weights only load failed",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(target, allow_harmless_types, needed=has_parameter("checkpoint_dir"), when={"megatron-core": releases})
        for target, releases in (
            (f"{_MODULE}:TorchCommonLoadStrategy.load_common", "<0.17"),
            (f"{_MODULE}:load_common", ">=0.17"),
        )
    ],
)
