"""Example calls that the contract test repeats after each order of import, and under torch.compile.

Every module of this package is loaded. An example returns `(function, args, kwargs)`: a call that goes through
its patch and gives tensors or plain values. It runs on one rank, with Megatron's process groups started.
"""

import importlib
import pkgutil

EXAMPLES = {}


def example(patch_id):
    def register(make):
        EXAMPLES[patch_id] = make
        return make

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
