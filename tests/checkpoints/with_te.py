"""Resume across releases on a GPU, with TransformerEngine.

python -m tests.checkpoints.with_te save FOLDER/VERSION [SCENARIO...]     with each release
python -m tests.checkpoints.with_te resume FOLDER [SCENARIO...]           then with each again
"""

import os
import sys
from pathlib import Path

import torch

from tests.checkpoints import job
from tests.checkpoints.scenarios import WITH_TE
from tests.support.gpu import on_gpu

# TransformerEngine 2.21 reads pickled FP8 state only if told that it may.
TRUSTED = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}


def save(name, folder):
    torch.save(on_gpu(job.uninterrupted, WITH_TE[name].saved, folder / name), folder / f"{name}.pt")


def resume(name, folder):
    resumed, expected = on_gpu(job.resumed, WITH_TE[name].resumed, folder / name), torch.load(folder / f"{name}.pt")
    job.assert_resumed(WITH_TE[name], resumed, expected)


def main(verb, folder, *names):
    os.environ.update(TRUSTED)
    names, folder = names or WITH_TE, Path(folder)
    if verb == "save":
        work = [(save, name, folder) for name in names if WITH_TE[name].saved.runs_here]
    else:
        saved = [(name, path.parent) for name in names for path in sorted(folder.glob(f"*/{name}.pt"))]
        work = [(resume, name, source) for name, source in saved if WITH_TE[name].resumed.runs_here]
    failures = 0
    for action, name, place in work:
        try:
            action(name, place)
        except Exception as error:
            failures += 1
            print(f"{name} of {place.name}: {error!r:.400}\n{str(error.__cause__ or '')[-900:]}", flush=True)
    print(f"{verb}: {len(work) - failures} of {len(work)}")
    return bool(failures) or not work


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
