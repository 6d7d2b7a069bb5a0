"""SGLang imports its compiled kernels even where it computes with torch. Here they import, and fail if called."""

import importlib.abc
import importlib.util
import sys

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"SGLang called the compiled kernel {name}, which this machine does not have")

    return absent


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname, path=None, target=None):
        # Without `scalar_type` SGLang uses a substitute of its own.
        if fullname.startswith(f"{__name__}.") and not fullname.endswith(".scalar_type"):
            return importlib.util.spec_from_loader(fullname, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Importer())
