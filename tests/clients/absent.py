"""Get verl's FSDP workers, which its Megatron workers import, past the absence of flash-attn and apex."""

import builtins


class _Name(type):
    """Stands for a module or anything in one. It can be imported and subclassed, but calling it fails the test."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return placeholder(f"{cls.__name__}.{name}")

    def __call__(cls, *args, **kwargs):
        raise AssertionError(f"{cls.__name__} was called, but only its name is there")


def placeholder(name):
    return _Name(name, (), {})


def pretend(*packages, to):
    """From now on, the modules under `to` get placeholders for `packages`. Megatron and the rest still lack them."""
    original = builtins.__import__

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        importer = (globals or {}).get("__name__", "")
        if not level and name.partition(".")[0] in packages and importer.startswith(to):
            return placeholder(name)
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
