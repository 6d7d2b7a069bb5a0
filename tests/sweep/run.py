"""Run cells on real ranks and judge them. Cells of one layout share their processes."""

import collections
import contextlib
import faulthandler
import hashlib
import itertools
import math
import pickle
import re
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

import mcompat
from mcompat.versions import matches
from tests.support import processes
from tests.support.notices import said
from tests.sweep import oracle, step

TOLERANCE = 1e-5
_PATIENCE = 60  # seconds for one cell


class Verdict(NamedTuple):
    outcome: str  # agrees, refused, wrong or fails
    detail: str
    warnings: tuple = ()
    digest: str = ""  # of every number, bit for bit


class Failure(NamedTuple):
    is_refusal: bool
    message: str


def compiles(cell):
    """From 0.17, Megatron builds a C++ extension the first time that it recomputes a norm."""
    return cell.recompute == "modules" and matches(">=0.17")


def _attempt(cell):
    try:
        with said() as messages:
            result = step.step(cell)
    except Exception as error:
        by_name = isinstance(error, mcompat.MCompatError) or bool(
            re.search("not (yet )?support|only works", str(error))
        )
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(by_name, f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})")
    return result | {"warnings": messages}


def _results(folder, index):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{index}-*.done"))]


def _serve(cells, folder, numerics, skip):
    """Stops at a cell that fails on some ranks only, since the others may be stuck in a collective."""
    mcompat.apply(numerics=numerics, skip=skip)
    step.initialize(cells[0])
    for index, cell in enumerate(cells):
        faulthandler.dump_traceback_later(_PATIENCE * (8 if compiles(cell) else 1), exit=True)
        result, path = _attempt(cell), folder / f"{index}-{torch.distributed.get_rank()}"
        path.write_bytes(pickle.dumps(result))
        path.rename(f"{path}.done")
        failed, began = isinstance(result, Failure), time.monotonic()
        while len(list(folder.glob(f"{index}-*.done"))) < cell.ranks:
            if failed and time.monotonic() - began > (10 if result.is_refusal else 1):
                raise RuntimeError("out of step")
            time.sleep(0.002)
        if failed and len({isinstance(each, Failure) and each for each in _results(folder, index)}) > 1:
            raise RuntimeError("out of step")
    faulthandler.cancel_dump_traceback_later()


def _largest_error(got, want):
    """Relative errors, each tensor by its own norm. One that is all but zero is judged beside the largest."""
    errors = [(abs(sum(rank["loss"] for rank in got) / want["loss"] - 1), "the loss")]
    errors += [(abs(rank["norm"] / want["norm"] - 1), "the gradient norm") for rank in got]
    for kind in ("gradients", "weights"):
        floor = 0.01 * max(whole.norm() for whole in want[kind].values())
        assert not (odd := {name for rank in got for name, _, _ in rank[kind]} ^ want[kind].keys()), odd
        for name, split, tensor in (each for rank in got for each in rank[kind]):
            right = step.part(name, split, want[kind][name])
            error = (torch.from_numpy(tensor) - right).norm() / max(right.norm(), floor)
            errors.append((float(error), f"the {kind} of {name}"))
    return max((math.inf if math.isnan(error) else error, what) for error, what in errors)


def _judge(cell, results, tolerance):
    if failures := [each for each in results if isinstance(each, Failure)]:
        refused = len(failures) == cell.ranks and all(each.is_refusal for each in failures)
        return Verdict("refused" if refused else "fails", f"on {len(failures)} of {cell.ranks}: {failures[0].message}")
    if len(results) < cell.ranks:
        return Verdict("fails", "a rank hung or died")
    error, what = _largest_error(results, oracle.step(cell))
    numbers = b"".join(each[2].tobytes() for rank in results for each in rank["gradients"] + rank["weights"])
    said = tuple(sorted({message for rank in results for message in rank["warnings"]}))
    outcome = "agrees" if error <= tolerance else "wrong"
    return Verdict(outcome, f"{error:.1e} in {what}", said, hashlib.sha1(numbers).hexdigest())


def _judge_all(cells, folder, tolerance):
    begun = list(itertools.takewhile(lambda index: any(folder.glob(f"{index}-*.done")), range(len(cells)))) or [0]
    return {cells[index]: _judge(cells[index], _results(folder, index), tolerance) for index in begun}


def by_layout(cells):
    groups = collections.defaultdict(list)
    for cell in cells:
        groups[cell.layout].append(cell)
    return list(groups.values())


def sweep(cells, launch=processes.patched, numerics="none", skip=(), tolerance=TOLERANCE):
    """Each cell's verdict. `launch` is `patched`, `stock` or one of their likes for the GPU."""
    verdicts = {}
    for group in by_layout(cells):
        while waiting := [cell for cell in group if cell not in verdicts]:
            with tempfile.TemporaryDirectory() as folder:
                with contextlib.suppress(RuntimeError):  # the verdict of the last cell begun says why
                    launch(_serve, waiting, Path(folder), numerics, skip, ranks=waiting[0].ranks)
                verdicts |= processes.fresh(_judge_all, waiting, Path(folder), tolerance)
    return verdicts


def depends_on_layout(cell):
    """Whether 0.21's own definitions make this cell's step differ from that of one rank and one micro-batch."""
    split, whole = oracle.step(cell)["gradients"], oracle.step(cell.unsplit())["gradients"]
    return any((split[name] - whole[name]).norm() > 1e-6 * whole[name].norm() for name in whole)


def expected_outcome(cell):
    """With every alignment on: refused only for what the release lacks or no release trains rightly."""
    lacking = [
        cell.mtp and (cell.value_head or matches("<0.12")),
        cell.recompute == "modules" and matches("<0.12"),
        cell.capacity and cell.has("allgather") and matches("<0.12"),
        cell.balancing == "global_aux_loss" and matches("<0.15"),
        cell.has("padding-mask") and matches("<0.16"),
        cell.mtp and cell.pp > 1 and cell.has("learned-positions"),
    ]
    return "refused" if any(lacking) else "agrees"
