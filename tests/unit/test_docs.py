import re

import pytest

from matrix.reference import DOCS, PAGES

ROOT = DOCS.parent


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_generated_page_is_current(path):
    assert path.read_text() == PAGES[path](), "run: python -m matrix.reference"


def test_links_lead_to_files_and_the_readme_lists_every_page():
    linked = {
        page: {(page.parent / target).resolve() for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())}
        for page in (ROOT / "README.md", *DOCS.glob("*.md"))
    }
    assert [target for targets in linked.values() for target in targets if not target.exists()] == []
    assert set(DOCS.glob("*.md")) <= linked[ROOT / "README.md"]


def test_ci_runs_the_readmes_test_command():
    assert f"\n{(ROOT / '.ci' / 'run').read_text().splitlines()[-1]}\n" in (ROOT / "README.md").read_text()


def test_links_to_sections_find_their_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = {page: anchors(page) for page in (ROOT / "README.md", *DOCS.glob("*.md"))}
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in pages
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
        if anchor not in pages[(page.parent / file).resolve() if file else page]
    ]
    assert broken == []
