"""One tensor through a distributed checkpoint, by way of the shared queue if the save is asynchronous."""

import torch

WEIGHT = [1.0, 2.0, 3.0]


def save_and_load(folder, **arguments):
    from megatron.core import dist_checkpointing

    def state(values):
        return {"weight": dist_checkpointing.ShardedTensor.from_rank_offsets("weight", torch.tensor(values))}

    request = dist_checkpointing.save(state(WEIGHT), str(folder), **arguments)
    if request is not None:
        from megatron.core.dist_checkpointing.strategies.base import async_calls

        async_calls.schedule_async_request(request)
        assert async_calls.maybe_finalize_async_calls(blocking=True) == [0]
    return dist_checkpointing.load(state([0.0] * 3), str(folder))["weight"].tolist()
