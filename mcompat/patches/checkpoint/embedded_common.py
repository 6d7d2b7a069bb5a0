"""From 0.19 the state that is not sharded lies inside the checkpoint. Earlier releases look only for `common.pt`.

With this patch they read it from either place, through `load`, `load_common_state_dict` and `load_content_metadata`.
The embedded state is read with `weights_only`: a class that is neither known to be harmless nor registered with
`torch.serialization.add_safe_globals` is refused by name.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap


def read_from_either_place(original: Function) -> Function:
    signature = signature_of(original)

    def load_common(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.common_state import embedded_common_state

        state = embedded_common_state(signature.bind(*args, **kwargs).arguments["checkpoint_dir"])
        return original(*args, **kwargs) if state is None else state

    return load_common


_MODULE = "megatron.core.dist_checkpointing.strategies.common"

PATCH = Patch(
    id="checkpoint-embedded-common",
    symptom="CheckpointingException: Common file common.pt does not exist",
    when={"megatron-core": ">=0.11,<0.19"},
    actions=[
        wrap(target, read_from_either_place, needed=has_parameter("checkpoint_dir"), when={"megatron-core": releases})
        for target, releases in (
            (f"{_MODULE}:TorchCommonLoadStrategy.load_common", "<0.17"),
            (f"{_MODULE}:load_common", ">=0.17"),
        )
    ],
)
