import json
from pathlib import Path

import pytest


@pytest.fixture
def saved(cli):
    Path("a.json").write_text(cli("doctor", "--json")[1])
    return Path("a.json").read_text()


def differences(cli, content):
    Path("b.json").write_bytes(content)
    code, output, errors = cli("doctor", "--json", "--compare", "a.json", "b.json")
    assert code == 0, errors
    return [tuple(change.values()) for change in json.loads(output)["differences"]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: f"== PyTorch ©==\n{{job 7}} warning\n{text}exit 1\n".encode("cp1252"),
        lambda text: f"Ours:\n```json\n{text}```\n".encode(),
    ],
)
def test_a_report_as_people_save_it(cli, saved, save):
    changed = saved.replace('"settings": {', '"settings": {"MCOMPAT_STRICT": "1", "PYTHONPATH": "x"}, "old": {')
    expected = differences(cli, changed.encode())
    assert ("settings", "MCOMPAT_STRICT", None, "1") in expected
    assert differences(cli, save(changed)) == expected


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "Packages (mcompat 0.1.0)", "holds no doctor report"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text + text, "holds 2 reports"),
        (lambda text: text + text[:200], "cut short"),
        (lambda text: text.replace("doctor/1", "doctor/2"), "schema 'mcompat-doctor/2'"),
        (lambda text: text.replace('"patches"', '"x"'), "'patches' is missing"),
        (lambda text: json.dumps({**json.loads(text), "packages": 3}), "wrong type"),
    ],
)
def test_a_file_that_is_no_report(cli, saved, spoil, words):
    Path("b.json").write_text(spoil(saved))
    code, output, errors = cli("doctor", "--compare", "a.json", "b.json")
    assert (code, output) == (2, "") and "b.json" in errors and words in errors


def test_equal_reports(cli, saved):
    assert cli("doctor", "--compare", "a.json", "a.json")[1].endswith("0 differences\n")
