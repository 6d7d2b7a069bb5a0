"""The tests import TransformerEngine and megatron.training, which are not under test and in no older wheel.

Only the test modules get these answers. A test that really uses either fails on its own release, and is not counted.
"""

import builtins
import random

from mcompat.engine.overlay import Overlay

_ABSENT = ("transformer_engine", "megatron.training", "megatron.legacy")


class _Absent:
    def __getattr__(self, name):
        if name.startswith(("__", "_pytest")):
            raise AttributeError(name)
        return _seed if name == "_set_random_seed" else self

    def __call__(self, *args, **kwargs):
        raise ImportError("TransformerEngine and megatron.training are not part of this run")


def _seed(seed_, data_parallel_random_init=False):
    import torch
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    random.seed(seed_)
    torch.manual_seed(seed_)
    model_parallel_cuda_manual_seed(seed_)


def answer_imports():
    real = builtins.__import__

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        if "/unit_tests/" not in ((globals or {}).get("__file__") or ""):
            return real(name, globals, locals, fromlist, level)
        if name.startswith(_ABSENT):
            return _Absent()
        module = real(name, globals, locals, fromlist, level)
        if asked := {"is_te_min_version", "is_fa_min_version"}.intersection(fromlist or ()):
            return Overlay(module, **dict.fromkeys(asked, lambda *args, **kwargs: False))
        return module

    builtins.__import__ = import_
