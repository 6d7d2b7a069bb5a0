"""The sweep that docs/differences.md describes. With `-s`, the slow test prints this release's row of its table."""

import collections
import random
import re

import pytest

from mcompat.versions import installed
from tests.support.processes import LAYERS, fresh, stock
from tests.sweep.cells import every_cell
from tests.sweep.run import by_layout, compiles, depends_on_layout, expected_outcome, sweep

RELEASE = installed("megatron-core").version
# Each option alone, and the side losses per token under sequence and context parallelism.
SAMPLE = r"(?!recompute-modules)([^+]*|(sp|cp)\+[^+]*\+per-token\+uneven-mask)"


def surprises(verdicts):
    return {cell.name: verdict[:2] for cell, verdict in verdicts.items() if verdict.outcome != expected_outcome(cell)}


@pytest.mark.ci("0.11", "0.14", "0.17", "0.21")
def test_a_seeded_slice():
    """The fullest cells of one layout of two ranks. Each release draws its own."""
    group = random.Random(RELEASE).choice([group for group in by_layout(every_cell()) if group[0].ranks == 2])
    runnable = [cell for cell in group if expected_outcome(cell) == "agrees" and not compiles(cell)]
    assert surprises(sweep(sorted(runnable, key=lambda cell: cell.name.count("+"))[-5:], numerics="0.21")) == {}


@pytest.mark.slow
@pytest.mark.parametrize("names", [SAMPLE, ".*"], ids=["sample", "all"])
def test_the_cells(names):
    cells = [cell for cell in every_cell() if re.fullmatch(names, cell.name)]
    unpatched, by_default, aligned = sweep(cells, stock), sweep(cells), sweep(cells, numerics="0.21")
    for verdicts in (unpatched, by_default, aligned):
        print(RELEASE, dict(collections.Counter(verdict.outcome for verdict in verdicts.values())))
    assert surprises(aligned) == {}
    told = {cell for cell in cells if any("MCOMPAT_NUMERICS" in message for message in by_default[cell].warnings)}
    assert surprises({cell: by_default[cell] for cell in cells if cell not in told}) == {}
    right = [cell for cell in cells if unpatched[cell].outcome == "agrees"]
    assert [cell.name for cell in right if unpatched[cell].digest != by_default[cell].digest] == []


@pytest.mark.slow
def test_the_torch_backend_in_every_cell(monkeypatch):
    monkeypatch.setenv(LAYERS, "te")
    verdicts = sweep(list(every_cell()), numerics="0.21")
    print(RELEASE, dict(collections.Counter(verdict.outcome for verdict in verdicts.values())))
    assert surprises(verdicts) == {}


def dependent_cells():
    return [cell for cell in every_cell() if depends_on_layout(cell)]


@pytest.mark.slow
@pytest.mark.core(">=0.21")
def test_the_oracle_is_the_newest_release_on_one_rank():
    unsplit = list(dict.fromkeys(cell.unsplit() for cell in every_cell() if expected_outcome(cell) == "agrees"))
    assert surprises(sweep(unsplit)) == {}


@pytest.mark.slow
@pytest.mark.core(">=0.21")
def test_the_oracle_follows_the_layout_only_where_the_manual_says_so():
    def is_listed(cell):
        uneven = cell.mask != "full" or cell.packing or cell.has("padding-mask")
        by_microbatch = cell.balancing in ("aux_loss", "global_aux_loss") or (cell.balancing != "none" and cell.packing)
        return by_microbatch or cell.capacity == 1 or (uneven and (cell.loss == "three-values" or cell.mtp))

    dependent = fresh(dependent_cells)
    print(len(dependent), "of", len(every_cell()), "cells depend on the layout")
    assert dependent and [cell.name for cell in dependent if not is_listed(cell)] == []
