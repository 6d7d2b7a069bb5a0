"""To 0.17, `overlap_p2p_comm` with `deallocate_pipeline_outputs` frees an activation that is still being sent.

The next stage may then get whatever took its place. 0.18 waits for the send. Here the send is given its own reference
to the memory, which lasts until it ends. Whether a run would have lost the race cannot be known, so there is no
warning. It can go when 0.18 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def hold_the_memory(original: Function) -> Function:
    def _p2p_ops(*, tensor_send_next: Any, **kwargs: Any) -> Any:
        return original(tensor_send_next=None if tensor_send_next is None else tensor_send_next.detach(), **kwargs)

    return _p2p_ops


PATCH = Patch(
    id="pipeline-send-in-flight",
    symptom="With overlap_p2p_comm and deallocate_pipeline_outputs, a stage now and then gets garbage",
    when={"megatron-core": ">=0.11,<0.18"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.pipeline_parallel.p2p_communication:_p2p_ops",
            hold_the_memory,
            needed=has_parameter("tensor_send_next"),
        )
    ],
)
