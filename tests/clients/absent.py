"""Get a framework past the absence of TransformerEngine, flash-attn and apex, without editing it."""

import builtins
import functools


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


def choose_local_spec():
    """Frameworks ask Megatron for TransformerEngine's layers, and have no option to ask for the others."""
    from megatron.core.models.gpt import gpt_layer_specs

    original = gpt_layer_specs.get_gpt_decoder_block_spec

    @functools.wraps(original)
    def local(config, use_transformer_engine, **arguments):
        return original(config, use_transformer_engine=False, **arguments)

    gpt_layer_specs.get_gpt_decoder_block_spec = local
