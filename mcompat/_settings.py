"""Every MCOMPAT_* variable, parsed here and nowhere else. Loaded at interpreter start, so it stays cheap."""

import os

from mcompat.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    # Gets the value in lower case, without the spaces and quotes around it. Its ValueError says what is valid.
    Parser = Callable[[str], Any]

ALL = "all"  # in MCOMPAT_DISABLE
DEVICE_ONLY = "device"  # the MCOMPAT_AUTO value that the CPU device hands to child processes
NUMERICS = "0.21"  # the release whose numbers the alignments give

_ON = ("1", "true", "t", "yes", "y", "on", "enable", "enabled")
_OFF = ("0", "false", "f", "no", "n", "off", "disable", "disabled", "none")
_QUOTES = "\"'"  # `docker run --env-file` leaves them in the value
_OF_THE_TESTS = ("MCOMPAT_MATRIX_", "MCOMPAT_TEST_")


def switch(text: str) -> bool:
    if text not in ("", *_ON, *_OFF):
        raise ValueError(f"use 1 or 0 (on: {', '.join(_ON)}; off: {', '.join(_OFF)})")
    return text in _ON


def _one_of(*values: str) -> "Parser":
    """Gives None for a variable that is unset or switched off."""

    def parse(text: str) -> str | None:
        if text not in ("", *values, *_OFF):
            raise ValueError(f"use {' or '.join(values)}, or leave it unset")
        return text if text in values else None

    return parse


def _disabled_ids(text: str) -> str:
    return ALL if text in _ON else "" if text in _OFF else text


def _enabled_ids(text: str) -> str:
    if text != "none" and text in (*_ON, *_OFF):
        raise ValueError("it takes the ids of opt-in patches. MCOMPAT_AUTO=1 turns mcompat on, MCOMPAT_DISABLE=all off")
    return "" if text == "none" else text


# The engine checks patch ids against its manifest. docs/usage.md has a row for each variable.
SETTINGS: "dict[str, Parser]" = {
    "MCOMPAT_AUTO": lambda text: text if text == DEVICE_ONLY else switch(text),
    "MCOMPAT_BACKEND": _one_of("torch"),
    "MCOMPAT_DEVICE": _one_of("cpu", "cuda"),
    "MCOMPAT_DISABLE": _disabled_ids,
    "MCOMPAT_ENABLE": _enabled_ids,
    "MCOMPAT_NUMERICS": lambda text: _one_of(NUMERICS)(NUMERICS if text == f"{NUMERICS}.0" else text),
    "MCOMPAT_STRICT": switch,
}


def read(name: str, environ: "Mapping[str, str]" = os.environ, shown_as: str = "") -> "Any":
    """One variable's parsed value. Raises `UsageError`, with the valid values, for any other."""
    text = environ.get(name, "").strip().strip(_QUOTES).strip().lower()
    try:
        return SETTINGS[name](text)
    except ValueError as error:
        raise UsageError(f"{shown_as or name}={environ[name]!r} is not understood; {error}") from None


def read_all(environ: "Mapping[str, str]") -> "dict[str, Any]":
    return {name: read(name, environ) for name in SETTINGS}


def unknown_names(environ: "Mapping[str, str]") -> dict[str, str]:
    """Each variable that looks like one of ours and is not, with a sentence that names the nearest match."""
    unknown = {}
    for name in sorted(environ):
        if name.upper().startswith("MCOMPAT_") and name not in SETTINGS and not name.startswith(_OF_THE_TESTS):
            from difflib import get_close_matches

            nearest = get_close_matches(name.upper(), SETTINGS, 1, 0)[0]
            unknown[name] = f"{name} is not a setting of mcompat and has no effect. Did you mean {nearest}?"
    return unknown
