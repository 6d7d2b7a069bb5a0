"""Train a model through Megatron's own DDP, optimizer and schedule."""

import torch

from tests.support import models


def wrap(model, distributed_optimizer=False, **fields):
    """The model inside DDP, and its Adam optimizer. `fields` go to `OptimizerConfig`."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=distributed_optimizer)
    ddp = DistributedDataParallel(config=model.config, ddp_config=ddp_config, module=model)
    model.config.finalize_model_grads_func = finalize_model_grads
    fields = {"lr": 1e-2, "use_distributed_optimizer": distributed_optimizer, **fields}
    return ddp, get_megatron_optimizer(OptimizerConfig(**fields), [ddp])


def next_token_losses(model, batch):
    return model(**batch, labels=batch["input_ids"].roll(-1, 1))


def step(ddp, optimizer, seed=0, token_losses=next_token_losses):
    """One step on a global batch of four sequences. Returns its mean loss, on every rank."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    batches = [models.batch(1, seed=4 * seed + index) for index in range(4)][rank::ranks]

    def forward_step(iterator, model):
        losses = token_losses(model, next(iterator))
        return losses, lambda losses: (losses.float().mean(), {"loss": losses.float().mean().item()})

    ddp.zero_grad_buffer()
    optimizer.zero_grad()
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=[ddp],
        num_microbatches=len(batches),
        seq_length=models.LENGTH,
        micro_batch_size=1,
    )
    optimizer.step()
    total = torch.tensor([sum(report["loss"] for report in reports), len(reports)], dtype=torch.float64)
    total = total.cuda() if torch.distributed.get_backend() == "nccl" else total
    torch.distributed.all_reduce(total)
    return (total[0] / total[1]).item()
