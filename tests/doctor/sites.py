"""Real virtual environments, filled from published wheels and then broken the way users break them."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

from matrix import environments


class Shelf:
    """Each wheel, installed once into a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def get(self, wheel, python="3.11"):
        target = self.folder / wheel
        if not target.exists():
            options = ("--no-deps", "--python", sys.executable, "--python-version", python, "--target", target)
            environments.uv("pip", "install", *options, wheel)
        return target


def write(path, text=""):
    """Installed files are hard links into uv's cache, so a file is replaced, never written in place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    return path


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    write(path, text.replace(old, new, 1))


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def git(folder, *args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", *identity, "-C", folder, *args], text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "-c", "core.compression=0", "add", ".")
    git(folder, "commit", "-qm", "Add everything")
    return git(folder, "rev-parse", "HEAD")


class Report(dict):
    code = None

    def ids(self, *severities):
        """The findings of these severities; by default, all that are more than a note."""
        return sorted(f["id"] for f in self["findings"] if f["severity"] in (severities or ("error", "warning")))

    def finding(self, id_, subject=None):
        (found,) = [f for f in self["findings"] if f["id"] == id_ and subject in (None, f["subject"])]
        return found

    def evidence(self, id_, subject=None):
        return "\n".join(self.finding(id_, subject)["evidence"])

    def package(self, name):
        (found,) = [package for package in self["packages"] if package["name"] == name]
        return found

    def patch(self, id_):
        (found,) = [patch for patch in self["patches"] if patch["id"] == id_]
        return found

    def outcomes(self):
        return {step["name"]: step["outcome"] for step in self["steps"]}


class Interpreter:
    """Runs commands in `cwd` with the variables of `env`."""

    def __init__(self, python, cwd):
        self.python, self.cwd = python, cwd
        self.env = {**os.environ, "PYTHONPATH": str(environments.ROOT)}
        cwd.mkdir(exist_ok=True)

    def put_first_on_path(self, folder):
        self.env["PYTHONPATH"] = f"{folder}{os.pathsep}{self.env['PYTHONPATH']}"

    def run(self, *args, **env):
        command = [self.python, *map(str, args)]
        return subprocess.run(command, cwd=self.cwd, env={**self.env, **env}, capture_output=True, text=True)

    def doctor(self, *args, **env):
        # -P leaves the current folder off the path, as the `mcompat` script does.
        done = self.run("-P", "-m", "mcompat", "doctor", "--json", *args, **env)
        assert done.stdout and not done.stderr, done.stderr
        report = Report(json.loads(done.stdout))
        report.code = done.returncode
        assert report.code == (1 if report.ids("error") else 0)
        assert all(finding["remedy"] for finding in report["findings"])
        return report

    def paste(self, finding):
        """Run a remedy in a shell, and keep the variables that it sets."""
        script = f"{finding['command']} >&2 && env -0"
        done = subprocess.run(["bash", "-c", script], cwd=self.cwd, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.env = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)


class Site(Interpreter):
    """A new virtual environment that holds only what mcompat requires."""

    def __init__(self, folder, shelf):
        venv.create(folder / "venv", symlinks=True)
        super().__init__(folder / "venv" / "bin" / "python", folder / "work")
        self.folder, self.shelf = folder, shelf
        self.packages = environments.site_packages(self.python)
        for name in ("packaging", "wrapt"):
            (self.packages / name).symlink_to(Path(find_spec(name).origin).parent)

    def install(self, *wheels, into=None, python="3.11"):
        for wheel in wheels:
            source = self.shelf.get(wheel, python)
            ignore = shutil.ignore_patterns(".lock", "bin")
            shutil.copytree(source, into or self.packages, copy_function=_link, dirs_exist_ok=True, ignore=ignore)
        return self

    def with_torch(self):
        """torch and numpy 2, from the stack that the tests run on."""
        write(self.packages / "stack.pth", f"{Path(find_spec('torch').origin).parent.parent}\n")
        return self

    def tree(self, wheel, name="Megatron-LM", python="3.11"):
        """A release's source without its metadata, as in a clone."""
        root = self.folder / name
        self.install(wheel, into=root, python=python)
        shutil.rmtree(next(root.glob("*.dist-info")))
        return root
