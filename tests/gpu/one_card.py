"""For torchrun: run a script whose ranks each expect a GPU of their own, on as many as there are."""

import os
import runpy
import sys

import torch

from tests.support.gpu import sharing_a_card

if __name__ == "__main__":
    rank, cards = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > cards:
        os.environ.update(sharing_a_card(rank), LOCAL_RANK=str(rank % cards))
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
