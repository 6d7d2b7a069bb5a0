import json
import os
import sys

import pytest

from mcompat.cli import main
from mcompat.scan import api
from mcompat.scan.sources import MAX_BYTES
from mcompat.versions.table import CORE_RELEASES

BROKEN = "name = 'é'\nfrom megatron.core.utils import never_there\n"
COVERED = "from megatron.core.utils import unwrap_model\n"


@pytest.fixture
def scan(tmp_path, monkeypatch, capsys):
    """Write the files, and run the command among them. Returns the exit code and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["scan", *(arguments or (".", "--to", "0.12"))])
        return code, "".join(capsys.readouterr())

    return run


def test_the_data_has_the_tested_releases():
    assert tuple(api.load().releases) == CORE_RELEASES, "run `nox -s api`"


def test_the_text_names_the_line_the_releases_and_the_patch(scan):
    assert scan({"a.py": COVERED}) == (
        0,
        "a.py:1: covered: cannot import unwrap_model from megatron.core.utils "
        "(works on 0.14-0.21; patch unwrap-model)\n"
        "\nmegatron-core 0.12.3: 0 uncovered, 0 limited, 1 covered, 0 guarded\n"
        "Checked 1 use of megatron.core in 1 file.\n",
    )


def test_a_disabled_patch_covers_nothing(scan, monkeypatch):
    monkeypatch.setenv("MCOMPAT_DISABLE", "unwrap-model")
    assert scan({"a.py": COVERED})[0] == 1


def test_all_prints_a_table_and_each_uncovered_use_once(scan):
    code, text = scan({"a.py": BROKEN + COVERED}, ".", "--to", "all")
    assert (code, text.count("never_there"), text.count("unwrap_model")) == (1, 1, 0)
    rows = [line.split() for line in text.splitlines() if line.startswith("0.")]
    assert rows == [[release, "1", "0", str(int(release < "0.14")), "0"] for release in CORE_RELEASES]


def test_the_summary_says_which_bridge_was_assumed(scan):
    assert scan({"a.py": "import megatron.bridge.models"}, ".", "--to", "all")[1].splitlines()[-8::3] == [
        "On 0.11-0.14, megatron-bridge has no release, and was not checked.",
        "On 0.17, megatron-bridge is taken to be 0.4.2.",
        "On 0.21, megatron-bridge is taken to be 0.8.0.",
    ]


def test_json(scan):
    code, text = scan({"a.py": COVERED, "b.py": "print 1"}, ".", "--to", "0.12.3", "--json")
    report = json.loads(text)
    assert (code, report["schema"], report["passes"], report["files"], report["uses"]) == (0, 1, True, 1, 1)
    assert report["releases"] == {"0.12.3": {"uncovered": 0, "limited": 0, "covered": 1, "guarded": 0}}
    assert [(file["path"], file["mentions_megatron"]) for file in report["unread"]] == [("b.py", False)]
    assert report["findings"] == [
        {
            "path": "a.py",
            "line": 1,
            "release": "0.12.3",
            "status": "covered",
            "kind": "import",
            "name": "megatron.core.utils.unwrap_model",
            "message": "cannot import unwrap_model from megatron.core.utils",
            "works_on": list(CORE_RELEASES[3:]),
            "patches": ["unwrap-model"],
            "cell": None,
        }
    ]


@pytest.mark.parametrize(
    "content",
    [
        ("#\n" + BROKEN).encode("utf-8-sig"),
        ("#\n" + BROKEN).replace("\n", "\r\n").encode(),
        ("#\n" + BROKEN).replace("\n", "\r").encode(),
        ("# -*- coding: latin-1 -*-\n" + BROKEN).encode("latin-1"),
        ("# coding: gbk\n" + BROKEN.replace("é", "模型")).encode("gbk"),
        ("'\\d'\n" + BROKEN).rstrip().encode(),  # an escape that Python warns about
    ],
)
def test_the_way_a_file_is_saved_makes_no_difference(scan, content):
    assert scan({"a.py": content}) == scan({"a.py": "#\n" + BROKEN})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("import megatron\ndef f(:\n", "cannot parse it: line 2"),
        ("import megatron\n\0", "cannot parse it"),
        (BROKEN.encode("latin-1"), "cannot parse it"),
        (b"# coding: klingon\nimport megatron", "klingon"),
        (BROKEN.encode("utf-16"), "saved as UTF-16"),
        ("import megatron\nx = " + " + ".join(["1"] * 2000), "nested too deeply"),
        ("#" * MAX_BYTES + "\nimport megatron", "over the limit of 2,000,000"),
    ],
    ids=["syntax", "null", "undeclared", "unknown-encoding", "utf-16", "deep", "large"],
)
def test_a_file_that_cannot_be_read_is_reported_and_the_scan_goes_on(scan, content, reason):
    code, text = scan({"a.py": content, "b.py": COVERED})
    (line,) = [line for line in text.splitlines() if line.startswith("a.py: not read: ")]
    assert reason in line
    assert "b.py:1: covered" in text
    assert code == 1
    assert scan({}, ".", "--to", "0.12", "--exclude", "a.*")[0] == 0


def test_links_pipes_and_odd_names_do_not_stop_it(scan, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling.py").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.py")
    code, text = scan({os.fsdecode(b"caf\xe9.py"): COVERED, "folder.py/a.b.py": COVERED})
    assert (code, text.count(": covered"), text.count(": not read")) == (0, 2, 2)


def test_environments_and_a_vendored_megatron_are_left_out(scan):
    others = [".git/a.py", "env/pyvenv.cfg", "env/a.py", "x/megatron/core/__init__.py", "x/megatron/core/a.py"]
    code, text = scan({"a.py": "", **dict.fromkeys(others, BROKEN)})
    assert (code, text.splitlines()[-1]) == (0, "Checked 0 uses of megatron.core in 1 file.")


def test_a_package_is_found_by_name_and_not_imported(scan, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "src")
    files = {
        "src/trainer/__init__.py": "from megatron.core import utils\nraise SystemExit",
        "src/trainer/part/__init__.py": "from trainer import utils\nutils.never_there",
    }
    for target in ("trainer", "trainer.part", "src", "src/trainer/part/__init__.py"):
        assert "part/__init__.py:2: uncovered" in scan(files, target, "--to", "0.12")[1]
    assert "trainer" not in sys.modules


def test_another_release_of_a_series_is_answered_with_a_note(scan):
    assert "using 0.16.1" in scan({"a.py": ""}, ".", "--to", "v0.16.0rc0")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.py", "--to", "0.1"], "there is API data for megatron-core 0.11-0.21"),
        (["a.py", "--to", "newest"], "there is API data for"),
        (["no/such", "--to", "all"], "neither a path nor a package"),
        (["", "--to", "all"], "neither a path nor a package"),
        (["a.py", "docs", "--to", "all"], "docs holds no Python file"),
    ],
)
def test_a_wrong_call_exits_with_2(scan, arguments, message):
    code, text = scan({"a.py": "", "docs/a.md": ""}, *arguments)
    assert code == 2
    assert message in text
