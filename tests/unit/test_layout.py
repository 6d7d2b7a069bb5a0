"""Imports run one way, including those made inside functions."""

import ast
import graphlib
from pathlib import Path

import mcompat

ROOT = Path(mcompat.__file__).parent
ROWS = (
    "errors",
    "_settings",
    "versions",
    "engine",
    "_together hf_folder distcp",
    "value_head weights",
    "patches",
    "_trigger",
    "_api",
    "ranks rollout",
    "selftest scan",
    "doctor",
    "cli auto _startup runtime",
    "__main__",
)
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row.split()}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"}


def executed(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from executed(child)


def imported_by(path):
    for node in executed(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            choices = [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
        else:
            choices = [(alias.name,) for alias in node.names] if isinstance(node, ast.Import) else []
        for names in choices:
            ours = (name.removeprefix("mcompat.") for name in names if name.startswith("mcompat."))
            yield from [name for name in ours if name in FILES][:1]


IMPORTS = {name: set(imported_by(path)) - {name} for name, path in FILES.items()}


def top(name):
    return name.partition(".")[0]


def test_a_row_imports_only_from_the_rows_above_it():
    upward = [
        f"{name} imports {other}"
        for name, others in IMPORTS.items()
        for other in others
        if top(other) != top(name) and ROW_OF[top(other)] >= ROW_OF[top(name)]
    ]
    assert upward == []


def test_no_module_imports_itself_through_others():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_every_patch_file_is_in_the_manifest():
    from mcompat.patches.manifest import PATCHES

    listed = {
        f"{subject}.{file}"
        for subject in {patch.subject for patch in PATCHES}
        for file in __import__(f"mcompat.patches.{subject}", fromlist=["FILES"]).FILES
    }
    declaring = {
        name.removeprefix("patches.")
        for name, path in FILES.items()
        if name.startswith("patches.") and name.count(".") == 2 and "\nPATCH" in path.read_text()
    }
    assert declaring == listed
