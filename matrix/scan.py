"""`mcompat scan` on real frameworks, and the command that generates its API data."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import CORE_RELEASES, CORE_ROWS, MEGATRON_BRIDGE, tested_releases

_PYTHON = CORE_ROWS[-1].stack.python  # it must parse the newest wheel
_SCANNED = ("verl==0.5.0", "verl==0.7.1", "verl==0.9.1", "mbridge==0.15.1")


def _python() -> Path:
    return environments.plain("scan", _PYTHON, [*environments.TEST_TOOLS, "pip"])


def _wheels(session: nox.Session, requirements: Iterable[str]) -> Path:
    """A folder with the published wheels, which are read and never installed."""
    folder = environments.HOME / "wheels"
    for requirement in requirements:
        name, _, version = requirement.partition("==")
        if not any(folder.glob(f"{name.replace('-', '_')}-{version}-*.whl")):
            python = next((row.stack.python for row in CORE_ROWS if row.core == version), _PYTHON)
            options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
            run.python(session, _python(), "-m", "pip", "download", *options, requirement)
    return folder


@nox.session(tags=["ci"])
def scan(session: nox.Session) -> None:
    """The scanner on published frameworks, and the generator on the oldest wheel."""
    session.env["MCOMPAT_TEST_WHEELS"] = str(_wheels(session, [*_SCANNED, f"megatron-core=={CORE_RELEASES[0]}"]))
    run.pytest(session, _python(), "tests/scan")


@nox.session
def api(session: nox.Session) -> None:
    """Rebuild the scanner's API data and check the patches' targets. `-- --help` lists its options."""
    named = [word for argument in session.posargs for word in argument.split("=") if word[:1].isdigit()]
    bridges = [] if named else [f"{MEGATRON_BRIDGE}=={release}" for release in tested_releases(MEGATRON_BRIDGE)]
    wheels = _wheels(session, [*(f"megatron-core=={release}" for release in named or CORE_RELEASES), *bridges])
    run.python(session, _python(), "-m", "matrix.api_data.generate", str(wheels), *session.posargs)
