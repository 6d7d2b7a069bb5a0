"""Resume across releases on a GPU, with TransformerEngine.

python -m tests.checkpoints.with_te save FOLDER/VERSION [SCENARIO...]     with each release
python -m tests.checkpoints.with_te resume FOLDER [SCENARIO...]           then with each again
"""

import sys
import traceback
from pathlib import Path

import torch
from torch.distributed.checkpoint import CheckpointException

from mcompat.versions import installed
from tests.checkpoints import job
from tests.checkpoints.scenarios import WITH_TE
from tests.support.gpu import on_gpu

# TransformerEngine 2.21 reads pickled FP8 state only if told that it may.
TRUSTED = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}


def save(name, folder):
    torch.save(job.uninterrupted(WITH_TE[name].saved, folder / name), folder / f"{name}.pt")


def resume(name, folder):
    resumed, expected = job.resumed(WITH_TE[name].resumed, folder / name), torch.load(folder / f"{name}.pt")
    assert resumed["scales"] == expected["scales"]
    assert bool(expected["scales"]) == (WITH_TE[name].saved.fp8 and not WITH_TE[name].saved.fp8_recipe)
    # What is loaded is exact, but on a GPU the releases' steps differ in their last bits.
    releases = {folder.name, installed().version}
    tolerance = 1e-3 if len(releases) > 1 else 0.0
    if tolerance and name == "te-fp8-experts" and "0.11.0" in releases:
        tolerance = 0.25  # 0.11 weights the experts' outputs after their last layer, whose scales then do not fit
    job.assert_resumed(WITH_TE[name], resumed, expected, tolerance)


def run_all(verb, folder, names):
    """In one call, since each start of Megatron's process groups keeps NCCL's memory. Returns whether all passed."""
    if verb == "save":
        work = [(save, name, folder) for name in names if WITH_TE[name].saved.runs_here]
    else:
        saved = [(name, path.parent) for name in names for path in sorted(folder.glob(f"*/{name}.pt"))]
        work = [(resume, name, source) for name, source in saved if WITH_TE[name].resumed.runs_here]
    passed = 0
    for action, name, place in work:
        try:
            action(name, place)
            passed += 1
        except (Exception, CheckpointException):
            print(f"{name} of {place.name} failed: {traceback.format_exc(limit=-4)}", flush=True)
    print(f"{verb}: {passed} of {len(work)}", flush=True)
    return passed == len(work) > 0


if __name__ == "__main__":
    from tests.checkpoints import with_te

    sys.exit(not on_gpu(with_te.run_all, sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or list(WITH_TE), env=TRUSTED))
