"""What the doctor says about the installed megatron-bridge, against a real import."""

import pytest


@pytest.mark.slow
def test_incompatible_means_that_the_import_fails(row):
    report = row.doctor("--import", "mcompat.auto", "--import", "megatron.bridge")
    if any(package["name"] == "megatron-bridge" for package in report["packages"]):
        assert ("bridge-incompatible" in report.ids()) == ("import-failed" in report.ids())
    else:
        assert "No module named 'megatron.bridge'" in report.evidence("import-failed")
