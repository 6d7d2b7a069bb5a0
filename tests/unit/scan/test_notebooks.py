import json

import pytest

from mcompat.engine.selection import Selection
from mcompat.scan import render
from mcompat.scan.findings import scan
from mcompat.scan.sources import MAX_BYTES, Sources

IMPORT, USE = "from megatron.core import utils\n", "utils.never_there"


def notebook(*sources, **fields):
    cells = [{"cell_type": "code", "source": source.splitlines(True), "outputs": []} for source in sources]
    return {"cells": [{"cell_type": "markdown", "source": [USE]}, *cells], "metadata": {}, "nbformat": 4, **fields}


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, name="a.ipynb", target="."):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return scan(Sources([target]), ["0.16.1"], (), Selection())

    return run


def places(report):
    assert not report.unread
    return [(finding.cell, finding.line) for finding in report.findings]


def test_names_carry_across_cells_and_a_finding_names_its_cell(report):
    found = report(notebook(f"{IMPORT}raise SystemExit", "", f"x = 1\n{USE}\n", USE))
    assert places(found) == [(4, 2), (5, 1)]
    assert render.as_text(found).startswith("a.ipynb:cell 4:2: uncovered")


@pytest.mark.parametrize(
    "cell",
    [
        f"!pip install megatron-core\n%cd /content\n{USE}",
        f"pip install -q megatron-core\nutils.divide?\n{USE}",
        f"files = !ls\nif files:\n    %time {USE}",
        f"!torchrun \\\n  --nproc-per-node 2 train.py\n{USE}",
        f"for n in (1, 2):\n    !echo {{n}}\n{USE}",
        f"%%time\n\n{USE}",
        f"%%writefile train.py\n{IMPORT}{USE}",
        f"%env A=1\r\n\r\n{USE}\r\n",
        f"  x = 1\n  y = 2\n  {USE}",
        f"x = (7\n%len('ab'))\nawait {USE}",
    ],
)
def test_ipythons_own_lines_are_passed_over(report, cell):
    assert places(report(notebook(IMPORT, f"%%bash\n{USE} && ls", cell))) == [(4, 3)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_way_it_is_saved_makes_no_difference(report, encoding):
    text = json.dumps(notebook(IMPORT + USE), indent=1).replace("\n", "\r\n")
    assert places(report(text.encode(encoding))) == [(2, 2)]


def test_other_forms_of_the_format(report):
    as_text = {"cells": [{"cell_type": "code", "source": IMPORT + USE}]}
    old = {"nbformat": 3, "worksheets": [{"cells": [{"cell_type": "code", "input": [IMPORT, USE]}]}]}
    large_output = notebook(IMPORT + USE, image="A" * 2 * MAX_BYTES)
    assert [places(report(each)) for each in (as_text, old, large_output)] == [[(1, 2)], [(1, 2)], [(2, 2)]]


def test_a_broken_cell_fails_the_scan_and_the_others_are_read(report):
    found = report(notebook(IMPORT, "x = 1\ndef f(:", USE))
    assert [finding.cell for finding in found.findings] == [4]
    (unread,) = found.unread
    assert unread.reason.startswith("cell 3: ") and "line 2" in unread.reason and unread.mentions_megatron


@pytest.mark.parametrize(
    ("content", "name", "reason"),
    [
        (json.dumps(notebook(IMPORT)).encode()[:-9], "a.ipynb", "damaged"),
        ([IMPORT], "a.ipynb", "no list of cells"),
        (notebook(IMPORT, metadata={"kernelspec": {"language": "R"}}), "a.ipynb", "a notebook in R"),
        (notebook(IMPORT, "#" * MAX_BYTES), "a.ipynb", "bytes of code is over the limit"),
        (b"[" * 200_000 + IMPORT.encode(), "a.ipynb", "nested too deeply"),
        (notebook(IMPORT), "a.json", "neither a Python program nor a notebook"),
        (b"backend: megatron\n", "a.yaml", "neither a Python program nor a notebook"),
    ],
    ids=["cut", "list", "language", "large", "deep", "json", "yaml"],
)
def test_what_was_not_read_does_not_count_as_checked(report, content, name, reason):
    found = report(content, name, name)
    assert (found.files, found.passes) == (0, False)
    assert reason in found.unread[0].reason
