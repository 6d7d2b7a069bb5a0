"""The child never imports mcompat, like the checkpoint writers that Megatron spawns."""

import multiprocessing


def device():
    import torch

    return str(torch.ones(1, device="cuda").device)


if __name__ == "__main__":
    import mcompat.auto  # noqa: F401

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(device))
