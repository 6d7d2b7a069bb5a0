"""From 0.12 the static engine insists on tqdm, which megatron-core does not install. Without it there is now no bar.

It can go when the progress bar is optional.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from mcompat.engine import Patch, around_import, package_absent, replace
from mcompat.patches._declare import on
from mcompat.patches.inference._shared import INFERENCE

_MODULE = f"{INFERENCE}.engines.static_engine"


class _NoBar:
    def __init__(self, **options: Any) -> None:
        pass

    def update(self, count: int) -> None:
        pass


@contextmanager
def lend_tqdm() -> Iterator[None]:
    sys.modules["tqdm"] = placeholder = ModuleType("tqdm")
    vars(placeholder)["tqdm"] = _NoBar
    try:
        yield
    finally:
        del sys.modules["tqdm"]


PATCH = Patch(
    id="static-engine-without-tqdm",
    symptom="ImportError: tqdm is required for StaticInferenceEngine",
    when=on(">=0.12"),
    actions=[
        around_import(_MODULE, lend_tqdm, needed=package_absent("tqdm"), when=on("<0.13")),
        # These releases already put a mock in its place.
        replace(f"{_MODULE}:HAVE_TQDM", lambda _: True, needed=lambda found: not found, when=on(">=0.13")),
    ],
)
