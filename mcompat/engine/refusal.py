"""The error that a patch raises where it cannot be exact."""

from __future__ import annotations

from typing import NoReturn

from mcompat.errors import UnsupportedError
from mcompat.versions.locate import installed
from mcompat.versions.table import CORE


def refuse(
    what: str, *, since: str | None = None, until: str | None = None, why: str = "", package: str = CORE
) -> NoReturn:
    """Raise an error naming `what`, the installed release, and the first or last release that supports it."""
    found = installed(package)
    message = f"{what} is not supported on {package} {found.version if found else '(not installed)'}"
    if why:
        message += f": {why}"
    if since and until:
        message += f". It works on {package} {since} to {until}"
    elif since:
        message += f". It needs {package} {since} or later"
    elif until:
        message += f". The last release that supports it is {until}"
    raise UnsupportedError(message + ".")
