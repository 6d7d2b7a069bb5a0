"""A throwaway package for tests of the engine, which knows nothing of Megatron."""

import contextlib
import importlib
import sys
import textwrap

from mcompat import PatchError
from mcompat.engine import Patch, has_parameter, wrap
from mcompat.engine.engine import Engine
from mcompat.engine.selection import Selection
from mcompat.versions import Installed

FILES = {
    "__init__": "",
    "maths": """
        def double(x):
            "Twice x."
            return 2 * x

        class Base:
            def value(self):
                return 1

            @staticmethod
            def static():
                return 1

            @classmethod
            def named(cls):
                return 1

            @property
            def size(self):
                return 1

        class Child(Base):
            pass
    """,
    "user": "from toy.maths import double",
}


def add_100(original):
    def wrapper(*args, extra=0, **kwargs):
        return original(*args, **kwargs) + 100 + extra

    return wrapper


def patch(*actions, id="plus", range_=">=1", **fields):
    return Patch(
        id,
        "symptom",
        {"toy": range_},
        actions or [wrap("toy.maths:double", add_100, confirm=has_parameter("x"))],
        **fields,
    )


class Toy:
    def __init__(self, root):
        self.root = root
        for name, source in FILES.items():
            self.write(name, source)

    def write(self, name, source):
        path = self.root / "toy" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def load(self, name="maths"):
        return importlib.import_module(f"toy.{name}")

    def apply(self, *patches, version="1.0", **selection):
        self.engine = Engine(patches or [patch()], lambda package: Installed(package, version, ""))
        self.engine.apply(Selection(**{"defaults": True, **selection}))
        return self.engine

    def states(self):
        return [status.state for status in self.engine.status()]


@contextlib.contextmanager
def installed(root):
    saved = list(sys.meta_path), list(sys.path_hooks), list(sys.path), sys.dont_write_bytecode
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True  # a file rewritten within a second would be read from its old bytecode
    try:
        yield (toy := Toy(root))
    finally:
        if hasattr(toy, "engine"):
            with contextlib.suppress(PatchError):
                toy.engine.revert()
        sys.meta_path, sys.path_hooks, sys.path[:], sys.dont_write_bytecode = saved
        for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
            del sys.modules[name]
