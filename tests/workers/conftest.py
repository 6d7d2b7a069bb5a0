import shutil

import pytest

from tests.workers.installs import ROOT, Venv, uv


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of what a build reads, so that nothing can lean on the checkout."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "mcompat", folder / "mcompat", ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="session")
def wheel(source, tmp_path_factory):
    """Built by way of the sdist, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """The wheel, installed by pip beside torch, Megatron and Ray."""
    venv = Venv(tmp_path_factory.mktemp("installed"))
    venv.output("python", "-m", "pip", "install", "--quiet", "--no-compile", f"{wheel}[torch]")
    return venv


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """An interpreter with torch and Megatron, and no mcompat."""
    return Venv(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="session")
def unpacked(wheel, tmp_path_factory):
    """A `--target` install, for PYTHONPATH. Python reads no .pth file there."""
    folder = tmp_path_factory.mktemp("target")
    shutil.unpack_archive(wheel, folder, "zip")
    return str(folder)
