"""`mcompat doctor` and `mcompat patches` as commands, with no Megatron installed."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mcompat.doctor import collect, records
from mcompat.doctor.checks import backends, fit, requirements
from mcompat.patches.manifest import PATCHES

ROOT = Path(__file__).parents[3]
IDS = [patch.id for patch in PATCHES]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("doctor --json --markdown", "not allowed"),
        ("doctor --deep --timeout 0", "positive"),
        ("doctor --deep --timeout nan", "positive"),
        ("doctor --timeout 5", "--deep"),
        ("doctor --import train.py", "without .py"),
        ("doctor --compare a.json", "2 arguments"),
        ("doctor --compare a.json b.json", "cannot read a.json"),
        ("doctor --compare a.json b.json --deep", "does not go with"),
        ("patches cpu-devise", "did you mean 'cpu-device'"),
        ("patches ,", "empty"),
    ],
)
def test_wrong_calls(cli, arguments, words):
    code, output, errors = cli(*arguments.split())
    assert (code, output) == (2, "") and words in errors


@pytest.mark.parametrize("command", ["doctor -v", "doctor --markdown", "doctor --json", "patches", "patches --json"])
def test_every_patch_is_shown(cli, command):
    assert set(IDS) <= set(re.findall(r"[\w-]+", cli(*command.split())[1]))


def test_a_check_that_crashes_is_a_finding(cli, monkeypatch):
    monkeypatch.setattr(collect, "CHECKS", (lambda environment: 1 / 0, *collect.CHECKS))
    code, output, _ = cli("doctor")
    assert code == 1 and "ZeroDivisionError" in output and "[check-crashed]" in output and "[package-missing]" in output


def on_a_terminal(**env):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    output = b""
    with subprocess.Popen([sys.executable, "-m", "mcompat", "doctor"], stdout=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    return output.decode()


def test_colour_only_on_a_terminal(cli, monkeypatch):
    coloured, plain = on_a_terminal(), on_a_terminal(NO_COLOR="1")
    assert "\x1b[" in coloured and "\x1b" not in plain
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured).split() == plain.split()
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in cli("doctor")[1]


def test_a_path_that_the_locale_cannot_print():
    env = {**os.environ, "PYTHONIOENCODING": "ascii", "MEGATRON_LM_PATH": "/données/\udcff"}
    done = subprocess.run([sys.executable, "-m", "mcompat", "doctor"], env=env, capture_output=True, text=True)
    assert not done.stderr and "/donn\\xe9es/" in done.stdout


def test_explaining_a_patch(cli):
    (patch,) = [patch for patch in PATCHES if patch.id == "rotary-keywords"]
    output = cli("patches", " Rotary-Keywords")[1]
    assert patch.doc in output and patch.actions[0].target in output and "megatron-core is not installed" in output
    (record,) = json.loads(cli("patches", "--json", patch.id)[1])["patches"]
    assert (record["symptom"], record["when"], record["state"]) == (patch.symptom, patch.when, "skipped")


def test_the_list_works_while_a_variable_is_wrong(cli, monkeypatch):
    monkeypatch.setenv("MCOMPAT_DISABLE", "nonsense")
    code, output, errors = cli("patches")
    assert code == 0 and "cpu-device" in output and "nonsense" in errors


def test_the_patches_that_findings_name_exist():
    rescuers = [need.patch for need in backends.NEEDS if need.patch]
    assert {*rescuers, *requirements.LIFTED_BY.values(), *fit.ROPE_THETA.values()} <= set(IDS)


def test_the_manual_names_every_field_and_finding():
    manual = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/doctor.md").read_text()))
    kinds = (records.Report, records.Package, records.Finding, records.Step, records.PatchStatus)
    source = "".join(file.read_text() for file in (ROOT / "mcompat/doctor").rglob("*.py"))
    ids = set(re.findall(r'Finding\(\s*"([\w-]+)"', source))
    assert len(ids) > 20 and ids | {field.name for kind in kinds for field in dataclasses.fields(kind)} <= manual
