"""The weights, the global batch and the coefficients that the oracle and Megatron both start from."""

import zlib
from types import SimpleNamespace

import torch

from tests.sweep.cells import LENGTH, ROWS

VOCABULARY, HIDDEN, HEADS, GROUPS, WIDTH = 32, 16, 4, 2, 24
EXPERTS, TOP_K = 4, 2
BALANCING, Z_LOSS, MTP, BIAS_RATE = 0.5, 0.1, 0.7, 0.01
# With so large an epsilon, Adam's first step follows the size of the gradient and not only its sign.
RATE, EPSILON, DECAY, CLIP = 1.0, 1.0, 0.1, 0.05


def weight(name, shape):
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())), device="cpu")
    return 1 + 0.1 * values if "norm" in name else 0.2 * values


def global_batch(cell):
    """Rows of tokens. `slots` has the lengths of each row's sequences, and `real` is false in the gaps between them."""
    generator = torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(VOCABULARY, (2, ROWS, LENGTH), generator=generator)
    slots = [[(4, 12), (8, 8), (12, 4), (16,)][row % 4] if cell.packing else (LENGTH,) for row in range(ROWS)]
    positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in slots])
    sizes = torch.stack([torch.tensor(row).repeat_interleave(torch.tensor(row)) for row in slots])
    row, column = torch.arange(ROWS)[:, None], torch.arange(LENGTH)
    real = positions < sizes - (row % 3 if cell.packing == "gaps" else 0)
    padding = (column >= LENGTH - row) & cell.has("padding-mask")
    counts = {"full": row >= 0, "uneven": column >= 2 * row, "empty": row >= ROWS // 2}[cell.mask]
    mask = (counts & real & ~padding).float()
    return SimpleNamespace(
        tokens=tokens, labels=labels, positions=positions, slots=slots, real=real, padding=padding, mask=mask
    )


def microbatches(cell):
    """The rows of each, as [data-parallel rank, micro-batch, row]."""
    return torch.arange(ROWS).view(cell.dp, cell.count, -1)


def held(cell, batch, rows, cp_rank):
    """Where in the flattened global batch a context-parallel rank's tokens lie, shaped as the model gets them."""
    pieces = []
    for row in rows.tolist():
        for sequence in (row * LENGTH + torch.arange(LENGTH)).split(batch.slots[row]):
            pieces.append(sequence.view(2 * cell.cp, -1)[[cp_rank, -1 - cp_rank]].flatten())
    return torch.cat(pieces).view(1 if cell.packing else len(rows), -1)
