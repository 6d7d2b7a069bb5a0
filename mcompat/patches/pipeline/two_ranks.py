"""To 0.19, two pipeline ranks with virtual stages swap activations and gradients, with the default batched sends.

The next rank is then also the previous one, and messages are matched by their order alone, which differs between the
sender and the receiver. The same happens to the shapes that `variable_seq_lengths` sends. An exchange in both
directions is made as two, forward first, so the order inside each cannot matter. It can go when 0.20 is the oldest.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap
from mcompat.patches._declare import on

ID = "two-rank-pipeline-order"
MODULE = "megatron.core.pipeline_parallel.p2p_communication"


def _is_crossed(send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> bool:
    return (send_next is not None and send_prev is not None) or (recv_prev and recv_next)


def tensors_by_direction(original: Function) -> Function:
    def _batched_p2p_ops(**kwargs: Any) -> Any:
        receives = (kwargs[name] is not None for name in ("tensor_recv_prev", "tensor_recv_next"))
        crossed = _is_crossed(kwargs["tensor_send_next"], kwargs["tensor_send_prev"], *receives)
        if not crossed or kwargs["prev_pipeline_rank"] != kwargs["next_pipeline_rank"]:
            return original(**kwargs)
        corrected(ID, "the two pipeline ranks would take activations for gradients")
        forward = original(**kwargs | {"tensor_send_prev": None, "tensor_recv_next": None})
        return [*forward, *original(**kwargs | {"tensor_send_next": None, "tensor_recv_prev": None})]

    return _batched_p2p_ops


def _shapes(exchange: Function, ranks: int, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> Any:
    if ranks != 2 or not _is_crossed(send_next, send_prev, recv_prev, recv_next):
        return exchange(send_next, send_prev, recv_prev, recv_next)
    return exchange(send_next, None, recv_prev, False)[0], exchange(None, send_prev, False, recv_next)[1]


def shapes_by_direction(original: Function) -> Function:
    def function(tensor_send_next: Any, tensor_send_prev: Any, recv_prev: bool, recv_next: bool, config: Any) -> Any:
        ranks = config.pipeline_model_parallel_size
        return _shapes(
            lambda *some: original(*some, config), ranks, tensor_send_next, tensor_send_prev, recv_prev, recv_next
        )

    def method(self: Any, tensor_send_next: Any, tensor_send_prev: Any, recv_prev: bool, recv_next: bool) -> Any:
        ranks = self.pp_group.size()
        return _shapes(
            lambda *some: original(self, *some), ranks, tensor_send_next, tensor_send_prev, recv_prev, recv_next
        )

    return method if has_parameter("self")(original) else function


PATCH = Patch(
    id=ID,
    symptom="With two pipeline ranks and virtual stages, the loss differs from that of one rank, with no error",
    when=on(">=0.11,<0.20"),
    kind="correction",
    actions=[
        wrap(f"{MODULE}:_batched_p2p_ops", tensors_by_direction, needed=has_parameter("prev_pipeline_rank")),
        *(
            wrap(
                f"{MODULE}:{owner}_communicate_shapes", shapes_by_direction, needed=mentions("P2POp"), when=on(releases)
            )
            for owner, releases in (("", "<0.14"), ("P2PCommunicator.", ">=0.14"))
        ),
    ],
)
