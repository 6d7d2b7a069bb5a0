"""`mcompat doctor --job` on an installed release."""

JOB = ("--job", "tp=2", "cp=2", "etp=1", "num_moe_experts=8", "moe_aux_loss_coeff=0.01")


def subjects(report, id_):
    return {finding["subject"] for finding in report["findings"] if finding["id"] == id_}


def test_only_what_touches_the_job_is_listed_under_the_settings_in_force(site):
    site.install("megatron-core==0.13.1")
    report = site.doctor(*JOB)
    assert subjects(report, "numbers-differ") == {"router-losses-under-cp"}
    assert "factor is 0.5" in report.finding("numbers-differ")["summary"] and "numbers-differ" in report.ids("warning")
    assert "expert-gradient-groups" in subjects(report, "fault-removed")
    report = site.doctor(*JOB, MCOMPAT_NUMERICS="0.21", MCOMPAT_DISABLE="reduce-non-contiguous")
    assert subjects(report, "numbers-differ") == {"reduce-non-contiguous"}
