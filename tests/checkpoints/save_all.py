"""Save the scenarios, and the draws that fall on it, with the installed release: `save_all FOLDER [SCENARIO...]`."""

import sys
from pathlib import Path

import tests.conftest  # noqa: F401  (sets the environment, before torch loads)

if __name__ == "__main__":
    import torch

    from tests.checkpoints import draws, job
    from tests.checkpoints.scenarios import SCENARIOS
    from tests.support.processes import patched

    folder = Path(sys.argv[1])
    jobs = {name: SCENARIOS[name].saved for name in sys.argv[2:] or SCENARIOS if SCENARIOS[name].saved.runs_here}
    jobs.update({draw.name: draw.scenario.saved for draw in draws.chosen() if draw.saver == folder.name})
    for name, saved in jobs.items():
        torch.save(patched(job.uninterrupted, saved, folder / name, ranks=saved.ranks)[0], folder / f"{name}.pt")
