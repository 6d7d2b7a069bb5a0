import textwrap

import pytest

from mcompat.engine.selection import Selection
from mcompat.scan.findings import scan
from mcompat.scan.sources import Sources
from mcompat.versions.table import CORE_RELEASES


@pytest.fixture
def findings(tmp_path):
    """Scan `source`, and any other files given by name, against one series such as "0.12", or all."""

    def run(source, series="", patches=(), **files):
        for name, text in {"program": source, **files}.items():
            path = tmp_path.joinpath(*name.split("__")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))
        releases = [release for release in CORE_RELEASES if release.startswith(series)]
        report = scan(Sources([str(tmp_path)]), releases, patches, Selection(defaults=True))
        assert not report.unread
        return report.findings

    return run


@pytest.fixture
def verdicts(findings):
    return lambda *args, **kwargs: [(found.line, found.status) for found in findings(*args, **kwargs)]
