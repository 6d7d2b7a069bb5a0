import json

from tests.clients.commands import pair


def test_the_doctor_sees_no_wall_in_front_of_a_command_that_runs(tmp_path):
    # Its exit code may tell of other findings: these installations leave out declared dependencies.
    command = ["sh", "-c", f'"{pair.FIRST.python}" -m mcompat doctor --json 2>/dev/null; true']
    findings = json.loads(pair.FIRST.run(command, tmp_path))["findings"]
    assert [finding for finding in findings if finding["id"] in ("entry-point-blocked", "check-crashed")] == []
    if pair.FRAMEWORK != "Megatron-LM" or pair.FIRST.core < "0.20":  # later cores run an older release's script
        assert any(finding["id"] == "entry-point" for finding in findings)
