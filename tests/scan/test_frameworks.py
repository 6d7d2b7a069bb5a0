import ast
import functools
import shutil

import pytest

from mcompat.engine.selection import Selection
from mcompat.patches.manifest import PATCHES
from mcompat.scan.findings import scan
from mcompat.scan.render import spans
from mcompat.scan.sources import Sources
from mcompat.scan.values import in_core
from mcompat.versions.table import CORE_RELEASES

# How many distinct `from megatron.core... import name` fail on each release, guarded or not. Counted by a separate
# static survey of the same wheels.
MISSING_IMPORTS = {
    ("verl", "0.5.0"): [4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    ("verl", "0.7.1"): [21, 10, 7, 0, 0, 0, 1, 1, 1, 4, 4],
    ("verl", "0.9.1"): [29, 18, 13, 5, 4, 3, 3, 2, 2, 5, 4],
    ("mbridge", "0.15.1"): [8, 1, 1, 1, 2, 2, 4, 4, 4, 4, 5],
}


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    @functools.cache
    def unpack(name, version):
        folder = tmp_path_factory.mktemp(name)
        shutil.unpack_archive(wheel(name, version), folder, "zip")
        return folder / name

    return unpack


@pytest.fixture(scope="module")
def verl_findings(unpacked):
    report = scan(Sources([str(unpacked("verl", "0.5.0"))]), CORE_RELEASES, PATCHES, Selection(defaults=True))
    assert not report.unread
    return report.findings


@pytest.mark.parametrize(
    ("name", "file", "lines", "fails_on"),
    [
        ("get_megatron_optimizer(no_weight_decay_cond)", "utils/megatron/optimizer.py", {32}, "0.16-0.21"),
        ("ModelType.encoder_and_decoder", "utils/megatron_utils.py", {61, 79}, "0.17-0.19"),
        (
            "initialize_model_parallel(pipeline_model_parallel_split_rank)",
            *("workers/megatron_workers.py", {111, 741, 1019}, "0.14-0.21"),
        ),
    ],
)
def test_what_really_breaks_verl_is_found_with_its_patch(verl_findings, name, file, lines, fails_on):
    found = [finding for finding in verl_findings if finding.name == name]
    assert {(finding.path.endswith(file), finding.line) for finding in found} == {(True, line) for line in lines}
    assert spans({finding.release for finding in found}) == fails_on
    assert all(finding.patches and finding.status in ("covered", "limited") for finding in found)


def test_verl_has_no_finding_on_the_release_that_it_was_written_for(verl_findings):
    assert [finding for finding in verl_findings if finding.release == "0.12.3"] == []


@pytest.mark.parametrize(("name", "version"), MISSING_IMPORTS)
def test_the_missing_imports_are_those_of_the_survey(unpacked, tmp_path, name, version):
    """The survey ignored branches, so each import is scanned on its own."""
    trees = (
        ast.parse(file.read_bytes())
        for file in unpacked(name, version).rglob("*.py")
        if b"megatron.core" in file.read_bytes()
    )
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    (tmp_path / "imports.py").write_text("\n".join(map(ast.unparse, imports)))
    findings = scan(Sources([str(tmp_path)]), CORE_RELEASES, (), Selection()).findings
    counts = [len({f.name for f in findings if f.release == release and in_core(f.name)}) for release in CORE_RELEASES]
    assert counts == MISSING_IMPORTS[name, version]
