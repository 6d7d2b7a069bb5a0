"""Rows in which an optional package of Megatron's is absent, old or present."""

from __future__ import annotations

from pathlib import Path

from matrix import environments


def without_triton(version: str) -> Path:
    """torch's Linux wheel depends on triton, so link to everything else in the stack instead of installing it again."""
    on = environments.stack_of(version)
    python = environments.plain(f"no-triton-{version}", on.python, ["wrapt"], project=False)
    packages = environments.site_packages(python)
    for source in map(environments.site_packages, (environments.stack(on), environments.core(version))):
        for entry in source.iterdir():
            link = packages / entry.name
            if not entry.name.startswith("triton") and entry.suffix != ".pth" and not link.is_symlink() | link.exists():
                link.symlink_to(entry)
    return python
