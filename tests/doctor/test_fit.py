"""Whether the installed packages fit each other."""

import pytest

from tests.doctor.sites import edit, write

CORE = "megatron-core"
TRANSFORMERS_4, TRANSFORMERS_5 = "transformers==4.57.6", "transformers==5.8.1"
NUMPY_1 = "numpy==1.26.4"


def test_nothing_installed(bare):
    report = bare.doctor()
    assert (report.ids(), report.code, report["packages"]) == (["package-missing"], 1, [])
    assert {patch["state"] for patch in report["patches"]} == {"skipped", "disabled"}
    bare.paste(report.finding("package-missing"))
    report = bare.doctor()
    assert report.package(CORE)["version"] == "0.16.1"  # the newest for Python 3.11
    assert [f["subject"] for f in report["findings"] if f["id"] == "package-missing"] == ["torch", "numpy"]


def test_the_default_run_imports_neither_torch_nor_megatron(healthy):
    healthy.install("megatron-bridge==0.3.1", TRANSFORMERS_4)
    done = healthy.run("-X", "importtime", "-m", "mcompat", "doctor", MCOMPAT_DEVICE="cpu")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "packaging" in imported and not imported & {"torch", "megatron", "numpy", "transformers", "rich"}
    assert done.returncode == 0 and "0 errors, 0 warnings" in done.stdout and len(done.stdout.splitlines()) <= 30


@pytest.mark.parametrize(("change", "words"), [("MINOR = 30", "newer than"), ("MINOR = 9", "older"), ("", "readable")])
def test_untested_core(site, change, words):
    tree = site.tree("megatron-core==0.16.1")
    edit(tree / "megatron/core/package_info.py", "MINOR = 16", change)
    site.put_first_on_path(tree)
    assert words in site.doctor().finding("release-untested")["summary"]


@pytest.mark.parametrize(("version", "severity"), [("0.17.1", "warning"), ("0.21.0", "error")])
def test_a_checkout_that_needs_a_newer_python(site, version, severity):
    site.put_first_on_path(site.tree(f"megatron-core=={version}", python="3.12"))
    finding = site.doctor().finding("python-too-old")
    assert finding["severity"] == severity and finding["command"].endswith("megatron-core==0.16.1")
    assert "Megatron-LM off the path" in finding["remedy"]


def test_numpy_2_is_harmless_only_while_its_patch_is_on(site):
    site.install("megatron-core==0.15.3")
    report = site.doctor()
    assert report.ids() == [] and "numpy<2.0.0" in report.finding("requirement-harmless")["summary"]
    report = site.doctor(MCOMPAT_DISABLE="checkpoint-numpy-product")
    assert report.ids() == ["requirement-unmet"] and report.finding("patches-disabled")
    assert report.finding("requirement-unmet")["command"].endswith("'numpy<2.0.0'")


def test_the_cores_numpy_bound_gives_way_to_a_frameworks(site):
    site.install("megatron-core==0.15.3", "verl==0.9.1", NUMPY_1)
    report = site.doctor()
    assert report.finding("requirement-unmet", "verl: numpy")["command"].endswith("'numpy>=2.0.0'")
    assert "checkpoint-numpy-product makes unnecessary" in report.evidence("requirement-unmet", "verl: numpy")
    assert "numpy 1.26.4" in report.evidence("stack-untested")
    assert site.doctor(MCOMPAT_DISABLE="all").finding("requirements-conflict", "verl: numpy")


def test_a_bridge_whose_metadata_allows_a_core_that_it_cannot_import(site):
    site.install("megatron-core==0.15.3", "megatron-bridge==0.3.1")
    report = site.doctor()
    assert report.ids("error") == ["bridge-incompatible", "package-missing"]
    assert report.finding("package-missing")["command"].endswith(TRANSFORMERS_4)
    site.paste(report.finding("bridge-incompatible"))
    assert site.install(TRANSFORMERS_4).doctor().ids() == []


def test_an_untested_pair(healthy):
    report = healthy.install("megatron-bridge==0.2.0rc6", TRANSFORMERS_4).doctor()
    assert report.ids() == ["bridge-untested"]
    assert "megatron-bridge 0.3.1 with megatron-core 0.16.1" in report.evidence("bridge-untested")


def test_a_bridge_for_a_newer_python_and_transformers(healthy):
    report = healthy.install(TRANSFORMERS_4).install("megatron-bridge==0.5.1", python="3.12").doctor()
    assert report.finding("transformers-untested")["command"].endswith(TRANSFORMERS_5)
    assert report.finding("requirement-unmet", "megatron-bridge: python")
    assert report.finding("bridge-incompatible")["command"].endswith("megatron-bridge==0.3.1")


@pytest.mark.parametrize(
    ("engine", "torch"),
    [
        ("sglang==0.4.6.post5", "2.6.0"),  # declared under an extra
        ("sglang==0.5.5", "2.8.0"),
        pytest.param("vllm==0.11.0", "2.8.0", marks=pytest.mark.slow),  # a download of 440 MB
    ],
)
def test_an_engine_built_for_another_torch(healthy, engine, torch):
    finding = healthy.install(engine).doctor().finding("requirement-unmet", f"{engine.partition('=')[0]}: torch")
    assert finding["severity"] == "error" and f"torch=={torch}" in finding["command"]


@pytest.mark.parametrize(
    ("bridge", "verdict"),
    [
        ("mbridge==0.15.1", "has pins on torch and transformers that fit megatron-core 0.19.2 and mbridge 0.15.1"),
        ("megatron-bridge==0.6.2", "pins a transformers that does not fit: megatron-bridge 0.6.2 needs transformers"),
    ],
)
def test_whether_an_engines_pins_fit(site, bridge, verdict):
    site.install("sglang==0.5.12.post1", "megatron-core==0.19.2", bridge, python="3.12")
    assert verdict in site.doctor().finding("engine", "sglang")["summary"]


def test_an_engine_and_a_framework_that_want_different_transformers(healthy):
    report = healthy.install("sglang==0.5.5", "verl==0.9.1", TRANSFORMERS_5).doctor()
    evidence = report.evidence("requirements-conflict", "sglang: transformers")
    assert "sglang 0.5.5 requires transformers==4.57.1" in evidence and "verl 0.9.1 requires" in evidence


@pytest.mark.parametrize(("version", "problems"), [("2.8.0a0+34c6371d24.nv25.8", []), ("2.8.1", ["requirement-unmet"])])
def test_a_containers_own_torch_build(healthy, version, problems):
    write(healthy.packages / "torch/__init__.py")
    write(healthy.packages / f"torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}\n")
    report = healthy.install("sglang==0.5.5").doctor()
    assert (report.ids(), report.code) == (problems, 0)


def test_old_torch(site):
    write(site.packages / "torch/__init__.py")
    write(site.packages / "torch-2.4.1.dist-info/METADATA", "Name: torch\nVersion: 2.4.1\n")
    assert site.install("megatron-core==0.13.1").doctor().ids() == ["torch-too-old"]


def test_differences_in_numbers_follow_the_release(site):
    report = site.install("megatron-core==0.13.1").doctor()
    subjects = {finding["subject"] for finding in report["findings"] if finding["id"] == "numbers-differ"}
    assert "mla-mscale-old" in subjects and not subjects & {"mla-mscale-new", "cp-loss-always-scaled"}


@pytest.mark.parametrize("bridge", ["megatron-bridge==0.3.1", "mbridge==0.15.1"])
def test_transformers_5_under_an_older_bridge(healthy, bridge):
    healthy.install(bridge, TRANSFORMERS_5)
    assert healthy.doctor().ids() == []
    healthy.env["MCOMPAT_DISABLE"] = f"{bridge.partition('=')[0]}-rope-theta"
    report = healthy.doctor()
    assert report.ids("error") == ["transformers-incompatible"]
    healthy.paste(report.finding("transformers-incompatible"))
    assert healthy.doctor().code == 0
