"""A program that knows nothing of mcompat, and passes a keyword that no published release accepts."""

import os
import sys

import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
parallel_state.initialize_model_parallel()
table = RotaryEmbedding(8, 1.0)(4, packed_seq_params=None)
os.write(1, f"rank {rank}: {table[:, 0, 0, 0].tolist()}\n".encode())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
