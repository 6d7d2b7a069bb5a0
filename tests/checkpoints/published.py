"""Checkpoints that Megatron as published wrote, with the torch and numpy of its time.

`nox -s checkpoint_fixtures` makes them again. Only mcompat's CPU device is on while they are written.
"""

import argparse
import hashlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  (sets the environment, before torch loads)
from tests.checkpoints.job import Job

FOLDER = Path(__file__).with_name("fixtures")

# As published, 0.11 saves the distributed optimizer, and 0.15 saves buckets, only with a fused Adam.
FIXTURES = {
    "0.11.0-plain": Job(distributed=False, bf16=True),
    "0.11.0-flattened": Job(layout="dp2", bf16=True, fused=True),
    "0.13.1-flattened": Job(layout="tp2", tied=True),
    "0.15.3-buckets": Job(layout="dp2", bf16=True, fused=True, format="dp_reshardable"),
}


def digest(snapshot):
    tensors = sorted(snapshot["tensors"].items())
    return hashlib.sha256(b"".join(key.encode() + tensor.numpy().tobytes() for key, tensor in tensors)).hexdigest()


def unpack(name, into):
    """The checkpoint's folder, and the record of the run that went on from it."""
    with tarfile.open(FOLDER / f"{name}.tar.xz") as packed:
        packed.extractall(into, filter="data")
    return into / "checkpoint", json.loads((into / "expected.json").read_text())


def write_in(scratch, name):
    import numpy

    from tests.checkpoints import job

    os.chdir(scratch)  # torch records the path that it saves to
    common = {"args": argparse.Namespace(seed=7, order=numpy.array([5], dtype="uint32"))}
    record = job.uninterrupted(FIXTURES[name], "checkpoint", **common)
    return {"digest": digest(record["before"]), "steps": record["before"]["steps"], "losses": record["losses"]}


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    from tests.checkpoints import published
    from tests.support.processes import stock

    for name in (name for name in FIXTURES if name.startswith(sys.argv[1])):
        with tempfile.TemporaryDirectory() as scratch:
            expected = stock(published.write_in, scratch, name, ranks=FIXTURES[name].ranks)[0]
            Path(scratch, "expected.json").write_text(json.dumps(expected))
            with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as packed:
                for entry in ("checkpoint", "expected.json"):
                    packed.add(Path(scratch, entry), entry, filter=_anonymous)
