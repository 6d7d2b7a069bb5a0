"""Checkpoints that the tests cannot write for themselves.

Megatron as published wrote `FIXTURES`, with the torch and numpy of its time and only mcompat's CPU device on.
`nox -s checkpoint_fixtures` makes them again. `WITH_TE` were written on a GPU with TransformerEngine 2.21, by mcompat
at commit 1a1588e: `python -m tests.checkpoints.published VERSION-te`, with that commit's package first on the path.
"""

import argparse
import hashlib
import json
import os
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.checkpoints.job import Job
from tests.checkpoints.scenarios import TE, TE_AWARE

FOLDER = Path(__file__).with_name("fixtures")

# As published, 0.11 saves the distributed optimizer, and 0.15 saves buckets, only with a fused Adam.
FIXTURES = {
    "0.11.0-plain": Job(distributed=False, bf16=True),
    "0.11.0-flattened": Job(layout="dp2", bf16=True, fused=True),
    "0.13.1-flattened": Job(layout="tp2", tied=True),
    "0.15.3-buckets": Job(layout="dp2", bf16=True, fused=True, format="dp_reshardable"),
}
WITH_TE = {
    "0.14.0-te-remainders": TE_AWARE,
    "0.16.1-te-remainders-as-floats": TE_AWARE,
    "0.16.1-te-experts": replace(TE, moe=True, ffn=16),
    "0.18.2-te-fp8": replace(TE, fp8=True, ffn=16),
    "0.21.0-te-remainders-in-buckets": replace(TE_AWARE, format="dp_reshardable"),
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
    record = job.uninterrupted({**FIXTURES, **WITH_TE}[name], "checkpoint", **common)
    return {"digest": digest(record["before"]), "steps": record["before"]["steps"], "losses": record["losses"]}


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    from tests.checkpoints import published
    from tests.support.gpu import on_gpu
    from tests.support.processes import stock

    run, jobs = (on_gpu, WITH_TE) if "-te" in sys.argv[1] else (stock, FIXTURES)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name in (name for name in jobs if name.startswith(sys.argv[1])):
        with tempfile.TemporaryDirectory() as scratch:
            expected = run(published.write_in, scratch, name, ranks=jobs[name].ranks)[0]
            Path(scratch, "expected.json").write_text(json.dumps(expected))
            with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as packed:
                for entry in ("checkpoint", "expected.json"):
                    packed.add(Path(scratch, entry), entry, filter=_anonymous)
