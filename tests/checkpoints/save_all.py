"""Save every scenario with the installed release: `python -m tests.checkpoints.save_all FOLDER`."""

import sys
from pathlib import Path

import tests.conftest  # noqa: F401  (sets the environment, before torch loads)

if __name__ == "__main__":
    import torch

    from tests.checkpoints import job
    from tests.checkpoints.scenarios import SCENARIOS
    from tests.support.processes import patched

    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or SCENARIOS:
        saved = SCENARIOS[name].saved
        torch.save(patched(job.uninterrupted, saved, folder / name, ranks=saved.ranks)[0], folder / f"{name}.pt")
