"""Which code will really be imported."""

import shutil

import pytest

from matrix import environments
from tests.doctor.sites import commit_all, edit, git, write

CORE = "megatron-core"
PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "megatron-core"
version = "0.13.1"
[tool.setuptools.packages.find]
include = ["megatron.core", "megatron.core.*"]
"""


def test_wheel(healthy):
    report = healthy.doctor()
    core = report.package(CORE)
    assert (core["version"], core["kind"], core["commit"]) == ("0.16.1", "wheel", None)
    assert core["path"] == str(healthy.packages / "megatron" / "core")
    assert (report.ids(), report.code) == ([], 0)


def test_checkout_ahead_of_a_wheel(healthy):
    tree = healthy.tree("megatron-core==0.13.1")
    commit = commit_all(tree)
    healthy.put_first_on_path(tree)
    report = healthy.doctor()
    core = report.package(CORE)
    assert (core["version"], core["kind"], core["commit"], core["modified"]) == ("0.13.1", "checkout", commit, False)
    assert report.patch("checkpoint-numpy-product")["state"] == "pending"  # not for the 0.16 of the metadata
    assert "0.16.1" in report.finding("metadata-mismatch")["summary"]

    healthy.paste(report.finding("metadata-mismatch"))
    edit(tree / "megatron/core/enums.py", "import enum", "import enum  # edited")
    report = healthy.doctor()
    assert report.ids() == [] and report.package(CORE)["modified"]


def test_a_surrounding_repository_lends_no_commit(site):
    commit_all(write(site.folder / "project" / "train.py").parent)
    site.put_first_on_path(site.tree("megatron-core==0.13.1", "project/unpacked"))
    core = site.doctor().package(CORE)
    assert (core["kind"], core["commit"]) == ("folder", None)


def test_editable_install_whose_tree_moved_on(site):
    tree = site.tree("megatron-core==0.13.1")
    write(tree / "pyproject.toml", PROJECT)
    commit = commit_all(tree)
    environments.uv("pip", "install", "--python", site.python, "--no-deps", "--no-build-isolation", "-e", tree)
    report = site.doctor()
    assert (report.package(CORE)["kind"], report.package(CORE)["commit"], report.ids()) == ("editable", commit, [])

    edit(tree / "megatron/core/package_info.py", "MINOR = 13", "MINOR = 14")
    git(tree, "commit", "-qam", "Start the next release")
    report = site.doctor()
    assert report.package(CORE)["version"] == "0.14.1"
    assert report.finding("metadata-mismatch")["command"].endswith(f"-e {tree}")


def test_metadata_left_by_an_earlier_install(healthy):
    old = next(healthy.shelf.get("megatron-core==0.13.1").glob("*.dist-info"))
    shutil.copytree(old, healthy.packages / old.name)
    report = healthy.doctor()
    assert "0.13.1" in report.finding("metadata-mismatch")["summary"]
    healthy.paste(report.finding("metadata-mismatch"))
    report = healthy.doctor()
    assert (report.ids(), report.package(CORE)["version"]) == ([], "0.16.1")


def test_files_edited_in_place(healthy):
    edit(healthy.packages / "megatron/core/enums.py", "import enum", "import enum  # edited")
    (healthy.packages / "megatron/core/timers.py").unlink()
    report = healthy.doctor()
    assert report.finding("files-changed")["evidence"] == [
        "megatron/core/enums.py was edited",
        "megatron/core/timers.py is missing",
    ]
    healthy.paste(report.finding("files-changed"))
    assert healthy.doctor().ids() == []


def test_deep_finds_an_edit_that_keeps_the_size(bare):
    bare.install("megatron-core==0.16.1")
    edit(bare.packages / "megatron/core/transformer/transformer_config.py", "= True", "= None")
    assert "files-changed" not in bare.doctor().ids()
    assert "transformer_config.py was edited" in bare.doctor("--deep").evidence("files-changed")


@pytest.mark.parametrize("stray", ["megatron/__init__.py", "megatron.py"])
def test_a_stray_file_hides_the_namespace(healthy, stray):
    file = write(healthy.folder / "project" / stray)
    healthy.put_first_on_path(healthy.folder / "project")
    assert "No module named 'megatron.core'" in healthy.run("-c", "import megatron.core").stderr
    report = healthy.doctor()
    assert report.ids() == ["namespace-hidden"] and report.code == 1
    assert str(file) in report.finding("namespace-hidden")["summary"]
    healthy.paste(report.finding("namespace-hidden"))
    assert healthy.doctor().ids() == []


@pytest.mark.parametrize("text", ["", "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"])
def test_an_init_file_that_hides_nothing(healthy, text):
    write((healthy.folder / "project" if text else healthy.packages) / "megatron/__init__.py", text)
    healthy.put_first_on_path(healthy.folder / "project")
    assert healthy.doctor().ids() == []


def test_training_from_another_tree(healthy):
    newer = healthy.tree("megatron-core==0.17.1", python="3.12")
    write(healthy.packages / "checkout.pth", f"{newer}\n")
    report = healthy.doctor()
    assert report.ids("error") == ["mixed-trees"]
    assert "(core 0.16.1)" in report.evidence("mixed-trees") and "(core 0.17.1)" in report.evidence("mixed-trees")
    healthy.paste(report.finding("mixed-trees"))
    report = healthy.doctor()
    assert "mixed-trees" not in report.ids() and report.package(CORE)["version"] == "0.17.1"


def test_bridge_from_another_tree(healthy):
    bridge = healthy.tree("megatron-bridge==0.3.1", "Megatron-Bridge/src")
    healthy.put_first_on_path(bridge)
    assert "mixed-trees" not in healthy.doctor().ids()
    vendored = healthy.tree("megatron-core==0.15.3", "Megatron-Bridge/3rdparty/Megatron-LM")
    assert f"passed over: {vendored}" in healthy.doctor().evidence("mixed-trees", "megatron.bridge")


def test_a_checkout_between_a_bridge_and_its_core(healthy):
    healthy.install("megatron-bridge==0.3.1").put_first_on_path(healthy.tree("megatron-core==0.15.3"))
    healthy.paste(healthy.doctor().finding("mixed-trees", "megatron.bridge"))
    assert healthy.doctor().package(CORE)["version"] == "0.16.1"


def test_a_core_in_the_current_folder(healthy):
    healthy.cwd = healthy.tree("megatron-core==0.13.1")
    report = healthy.doctor()
    assert report.package(CORE)["version"] == "0.16.1"
    assert "(core 0.13.1)" in report.evidence("other-core-first")


def test_unreadable_metadata_crashes_checks_and_not_the_doctor(healthy):
    file = next(healthy.packages.glob("megatron_core*/METADATA"))
    write(file).write_bytes(b"\xff\xfe\x00broken")
    report = healthy.doctor()
    assert "UnicodeDecodeError" in report.evidence("check-crashed", CORE)
    assert report.package("torch") and report.finding("backend-missing", "apex")


def test_credentials_in_an_install_url_are_not_printed(healthy):
    url = "https://deploy:s3cr3t/p@ss@git.example.invalid/team/Megatron-LM.git"
    origin = f'{{"url": "{url}", "vcs_info": {{"vcs": "git", "commit_id": "{"ab" * 20}"}}}}'
    write(next(healthy.packages.glob("megatron_core*")) / "direct_url.json", origin)
    assert healthy.doctor().package(CORE)["commit"] == "ab" * 20
    for form in (("--verbose",), ("--json",), ("--markdown",)):
        output = healthy.run("-m", "mcompat", "doctor", *form).stdout
        assert "git.example.invalid/team" in output and "s3cr3t" not in output and "deploy" not in output
