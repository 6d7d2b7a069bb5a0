"""Throwaway environments that see neither the checkout nor this session's own install of it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")


def uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *args], check=True)


class Venv:
    def __init__(self, folder, shared=True):
        """With `shared`, it can import this session's torch, Megatron, Ray and pip."""
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = str(folder / "bin" / "python")
        self.site_packages = next(folder.glob("lib/python*/site-packages"))
        if shared:
            # A folder named in a .pth file is importable, but its own .pth files are not read.
            folders = [entry for entry in sys.path if entry.endswith("site-packages")]
            own = next(Path(sys.prefix).glob("lib/python*/site-packages"))
            (self.site_packages / "0-shared.pth").write_text("\n".join(f for f in folders if f != str(own)) + "\n")
            (self.site_packages / "megatron").symlink_to(own / "megatron")

    def environment(self, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return {**inherited, "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}", **variables}

    def run(self, *command, input=None, **variables):
        options = {"capture_output": True, "text": True, "timeout": 900, "cwd": self.folder}
        return subprocess.run([*map(str, command)], env=self.environment(**variables), input=input, **options)

    def output(self, *command, **variables):
        done = self.run(*command, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def distributions(self):
        return {path.name.partition("-")[0] for path in self.site_packages.glob("*.dist-info")}
