import sys

import pytest

from mcompat.versions import installed, matches
from mcompat.versions.locate import find_spec


def tree(root, minor, pre_release="", metadata=None):
    """The two files from which a version is read. Importing them would fail."""
    core = root / "megatron" / "core"
    core.mkdir(parents=True)
    (core / "__init__.py").write_text("raise SystemExit")
    (core / "package_info.py").write_text(
        f"MAJOR = 0\nMINOR = {minor}\nPATCH = 0\nPRE_RELEASE = {pre_release!r}\n1 / 0"
    )
    if metadata:
        (root / f"megatron_core-{metadata}.dist-info").mkdir()
    return core


def test_nothing_installed():
    assert installed() is None
    assert not matches(">=0.11")


def test_the_code_that_comes_first_on_the_path_wins_over_metadata(tmp_path, monkeypatch):
    tree(tmp_path / "site", 18, metadata="0.18.0")
    checkout = tree(tmp_path / "checkout", 16, "rc0")
    for folder in ("site", "checkout"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    assert installed() == ("megatron-core", "0.16.0rc0", str(checkout))
    assert matches(">=0.16") and not matches("<0.16")
    assert "megatron" not in sys.modules


@pytest.mark.parametrize("init", ["", "import pkgutil; __path__ = pkgutil.extend_path(__path__, __name__)"])
def test_a_stray_init_file_hides_the_core_unless_it_extends_the_path(tmp_path, monkeypatch, init):
    tree(tmp_path / "site", 18)
    (tmp_path / "stray" / "megatron").mkdir(parents=True)
    (tmp_path / "stray" / "megatron" / "__init__.py").write_text(init)
    for folder in ("site", "stray"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    assert (installed() is not None) == bool(init)


@pytest.mark.parametrize("metadata", ["0.14.0", None])
def test_an_unreadable_package_info_falls_back_to_the_metadata_beside_it(tmp_path, monkeypatch, metadata):
    (tree(tmp_path, 18, metadata=metadata) / "package_info.py").write_text("(")
    monkeypatch.syspath_prepend(tmp_path)
    assert installed().version == metadata


def test_a_folder_without_an_init_file_is_found_but_is_no_installation(tmp_path, monkeypatch):
    for name in ("legacy", "core"):
        (tmp_path / "megatron" / name).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert find_spec("megatron.legacy").submodule_search_locations == [str(tmp_path / "megatron" / "legacy")]
    assert find_spec("megatron.training") is None and installed() is None
