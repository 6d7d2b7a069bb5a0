"""The framework releases that the nox session installed, each in a folder of its own."""

import json
import os
import sys

_FOLDERS = json.loads(os.environ.get("MCOMPAT_TEST_CLIENTS", "{}"))


def releases(package):
    """The installed versions of a framework."""
    found = [wheel.partition("==")[2] for wheel in _FOLDERS if wheel.startswith(f"{package}==")]
    if not found:
        raise RuntimeError(
            f"no release of {package} is installed: run this test through its session in matrix/clients.py"
        )
    return found


def use(package, version):
    """Make one release importable. For a child process."""
    sys.path.insert(0, _FOLDERS[f"{package}=={version}"])
