"""What a test changes so that ms-swift and mcore-bridge import without TransformerEngine."""

from tests.clients import absent, installed


def put_on_path():
    for package in ("ms-swift", "mcore-bridge"):
        installed.use(package, *installed.releases(package))


def start():
    """Import mcore-bridge, which applies its patches."""
    from megatron.core.extensions import transformer_engine

    put_on_path()
    absent.pretend("transformer_engine", to="mcore_bridge")
    absent.choose_local_spec()
    # Megatron sets these to None without TransformerEngine; mcore-bridge patches one and passes them to `isinstance`.
    for name in ("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"):
        setattr(transformer_engine, name, absent.placeholder(name))
    import mcore_bridge  # noqa: F401
