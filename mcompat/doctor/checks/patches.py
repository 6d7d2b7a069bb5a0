"""mcompat's own settings."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from mcompat._settings import read, unknown_names
from mcompat.doctor.environment import Environment
from mcompat.doctor.records import Finding


def settings(environment: Environment) -> Iterator[Finding]:
    selection, error = environment.settings
    if error is not None:
        variable = re.findall(r"MCOMPAT_[A-Z]+", str(error))[0]
        yield Finding(
            "bad-setting",
            "error",
            variable,
            f"{variable} is wrong, so `import mcompat.auto` will raise. The patches are shown with default settings.",
            [str(error)],
            "Correct the variable or unset it.",
            f"unset {variable}",
        )
    for name, summary in unknown_names(os.environ).items():
        yield Finding("unknown-setting", "warning", name, summary, [], "Correct its name or unset it.", f"unset {name}")
    if error is None and read("MCOMPAT_AUTO") and "mcompat._startup" not in sys.modules:
        yield Finding(
            "auto-inactive",
            "error",
            "MCOMPAT_AUTO",
            "MCOMPAT_AUTO is set but has no effect, so workers will run unpatched.",
            ["this interpreter did not read mcompat-auto.pth when it started"],
            "Install mcompat into the environment, not by PYTHONPATH or --target, or start the job with `mcompat run`.",
        )
    if selection.env_disabled:
        yield Finding(
            "patches-disabled",
            "note",
            "MCOMPAT_DISABLE",
            f"MCOMPAT_DISABLE turns off: {', '.join(sorted(selection.env_disabled))}.",
            remedy="Unset it if it is left over from debugging.",
            command="unset MCOMPAT_DISABLE",
        )
    if selection.env_cpu:
        yield Finding(
            "cpu-device",
            "note",
            "MCOMPAT_DEVICE",
            "MCOMPAT_DEVICE=cpu is set: Megatron will run on the CPU even where there is a GPU.",
            remedy="Unset it before a real job.",
            command="unset MCOMPAT_DEVICE",
        )
