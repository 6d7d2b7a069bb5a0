import pytest

from matrix.reference import DOCS
from mcompat import UsageError
from mcompat._settings import SETTINGS, read, unknown_names
from tests.unit.test_api import python

ARMED = "import mcompat._startup; print(mcompat._trigger.armed())"


@pytest.mark.parametrize("name", ["MCOMPAT_AUTO", "MCOMPAT_STRICT"])
def test_the_usual_spellings_of_on_and_off(name):
    for value in ("1", "True", " YES", "y", "on\r", "enabled", '"1"'):
        assert read(name, {name: value}) is True
    for value in ("", "0", "False", "no", "n", "OFF", "none", "None", "disabled", "'0'", '""'):
        assert read(name, {name: value}) is False
    with pytest.raises(UsageError, match=f"{name}='2' is not understood.*true.*false"):
        read(name, {name: "2"})


def test_a_list_of_ids_given_as_a_switch():
    assert [read("MCOMPAT_DISABLE", {"MCOMPAT_DISABLE": value}) for value in ("1", "false")] == ["all", ""]
    for value in ("1", "0"):
        with pytest.raises(UsageError, match="ids of opt-in patches"):
            read("MCOMPAT_ENABLE", {"MCOMPAT_ENABLE": value})


def test_at_start_up_off_is_off_and_a_bad_value_fails_the_import_of_megatron():
    assert [python(ARMED, MCOMPAT_AUTO=value).stdout for value in ("none", "y")] == ["False\n", "True\n"]
    done = python("import mcompat._startup; print('started'); import megatron", MCOMPAT_AUTO="never")
    assert done.stdout == "started\n"
    assert "UsageError: MCOMPAT_AUTO='never' is not understood" in done.stderr


def test_an_unknown_name_gets_one_warning_with_the_nearest_match():
    done = python("import mcompat.auto; mcompat.apply()", MCOMPAT_DISABLED="all", MCOMPAT_MATRIX_HOME="/envs")
    assert done.returncode == 0
    assert done.stderr.count("MCompatWarning") == 1
    assert (
        "MCOMPAT_DISABLED is not a setting of mcompat and has no effect. Did you mean MCOMPAT_DISABLE?" in done.stderr
    )
    assert unknown_names({"mcompat_strict": "1"})["mcompat_strict"].endswith("MCOMPAT_STRICT?")


def test_the_manual_lists_every_variable():
    assert [name for name in SETTINGS if f"| `{name}=" not in (DOCS / "usage.md").read_text()] == []
