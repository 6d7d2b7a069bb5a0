"""`mcompat run` puts this folder on PYTHONPATH, to reach interpreters in which mcompat's .pth file is not in effect.

Every Python below the command runs this file, whatever its version or packages, so it needs only a bare Python 3.
"""

import os
import sys


class _Unpatchable:
    """Fails the import of Megatron, which would otherwise run unpatched without a word."""

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("megatron", "mbridge") and "mcompat.auto" not in sys.modules:
            # Not an ImportError: frameworks take that to mean that Megatron is absent, and carry on.
            raise RuntimeError(
                f"mcompat run cannot patch {name} in {sys.executable}: {self.cause}. "
                "Install mcompat and its dependencies for that interpreter."
            )


def _turn_on() -> None:
    if "mcompat._startup" in sys.modules or not os.environ.get("MCOMPAT_AUTO"):
        return
    from importlib.util import find_spec

    missing = [name for name in ("mcompat", "packaging", "wrapt") if find_spec(name) is None]
    if not missing:
        __import__("mcompat._startup")
    elif os.environ["MCOMPAT_AUTO"] == "1":  # as `mcompat run` left it; the parser of other values may be missing
        sys.meta_path.insert(0, _Unpatchable("it cannot import " + ", ".join(missing)))


def _run_the_shadowed_file() -> None:
    """Python imports one sitecustomize, and the site or the user may have their own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _turn_on()
    _run_the_shadowed_file()
