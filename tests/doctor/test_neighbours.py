"""Frameworks, backends and Ascend.

apex, flash-attn, slime, mcore_adapter and MindSpeed publish no wheels. Their tests lay out the files that matter.
"""

import pytest

from tests.doctor.sites import write

TRANSFORMERS = "transformers==4.57.6"


@pytest.mark.parametrize(("version", "bridge"), [("0.7.1", "mbridge"), ("0.9.1", "megatron-bridge")])
def test_verl_without_its_default_bridge(healthy, version, bridge):
    report = healthy.install(f"verl=={version}").doctor()
    assert f"uses {bridge} by default" in report.finding("framework-bridge-missing")["summary"]
    healthy.paste(report.finding("framework-bridge-missing"))
    report = healthy.doctor()
    assert f"converts weights with {bridge} " in report.finding("framework", "verl")["summary"]
    assert "bridge-incompatible" not in report.ids()


def test_verl_before_it_used_a_bridge(healthy):
    assert "its own code" in healthy.install("verl==0.5.0").doctor().finding("framework", "verl")["summary"]


def test_ms_swift_and_its_two_bridges(healthy):
    healthy.install("ms-swift==4.6.0", "megatron-bridge==0.3.1", TRANSFORMERS)
    assert "--bridge_backend megatron-bridge" in healthy.doctor().finding("framework-bridge-missing")["remedy"]
    report = healthy.install("mcore-bridge==1.6.5").doctor()
    assert "mcore-bridge 1.6.5 by default" in report.finding("framework")["summary"]
    assert report.ids() == ["backend-missing", "entry-point-blocked"]
    assert "importing mcore-bridge" in report.evidence("backend-missing", "transformer-engine")


def test_ms_swift_3_brings_its_own_core(healthy):
    tree = healthy.install("ms-swift==3.12.6").tree("megatron-core==0.15.3")
    assert "(core 0.15.3)" in healthy.doctor(MEGATRON_LM_PATH=str(tree)).evidence("other-core-first")


def test_slime(healthy):
    write(healthy.packages / "slime/__init__.py")
    assert healthy.doctor().ids() == []  # PyPI has an unrelated package of that name
    write(healthy.packages / "slime/backends/megatron_utils/initialize.py", 'assert np.__version__.startswith("1.")')
    report = healthy.doctor()
    assert report.ids() == ["training-missing"]
    assert healthy.doctor(MCOMPAT_DISABLE="slime-numpy-2").finding("requirement-unmet", "slime: numpy")


def test_the_first_wall_of_an_entry_point_and_its_remedy(healthy):
    write(healthy.packages / "mcore_adapter/__init__.py", "import os\nfrom . import models")
    source = "try:\n    import wandb\nexcept ImportError:\n    pass\nfrom addict import Dict\nimport mindspeed.ops"
    write(healthy.packages / "mcore_adapter/models.py", source)
    finding = healthy.doctor().finding("entry-point-blocked")
    assert "no GPU" in finding["summary"] or "TransformerEngine" in finding["summary"]
    healthy.paste(finding)
    finding = healthy.doctor().finding("entry-point-blocked")
    assert finding["summary"].endswith("mcore_adapter.models imports addict, which is not installed.")
    healthy.paste(finding)
    finding = healthy.doctor().finding("entry-point-blocked")
    assert "imports mindspeed" in finding["summary"] and finding["command"] is None  # PyPI's is another project
    write(healthy.packages / "mcore_adapter/models.py", "import addict")
    assert healthy.doctor().finding("entry-point")["summary"].endswith("can start.")


def test_mcore_adapter(healthy):
    write(healthy.packages / "mcore_adapter/__init__.py")
    metadata = "Name: mcore_adapter\nVersion: 0.8.0\nRequires-Dist: megatron-core>=0.13.0,<0.14.0\n"
    write(healthy.packages / "mcore_adapter-0.8.0.dist-info/METADATA", metadata)
    report = healthy.doctor()
    assert report.finding("framework", "mcore-adapter")
    assert report.finding("requirement-unmet")["command"].endswith("--no-deps megatron-core==0.13.1")


def test_what_a_patch_rescues_fails_again_when_it_is_off(healthy):
    failing, rescued = healthy.doctor().finding("backend-missing", "transformer-engine")["evidence"]
    assert "fp8" in failing and "num_moe_experts" in rescued and "num_moe_experts" not in failing
    unpatched = healthy.doctor(MCOMPAT_DISABLE="all")
    failing, ignored = unpatched.finding("backend-missing", "transformer-engine")["evidence"]
    assert "num_moe_experts" in failing and "fp8" in ignored


def test_a_core_that_cannot_be_imported_without_triton(site):
    site.install("megatron-core==0.18.2", python="3.12")
    assert site.doctor().finding("backend-missing", "triton")["severity"] == "note"
    assert site.doctor(MCOMPAT_DISABLE="all").finding("backend-missing", "triton")["severity"] == "error"


def test_the_empty_front_package_of_transformer_engine(healthy):
    finding = healthy.install("transformer-engine==2.20.2").doctor().finding("backend-incomplete")
    assert finding["severity"] == "error" and "transformer-engine[pytorch]==2.20.2" in finding["command"]

    def add(part, version):
        folder = healthy.packages / f"transformer_engine_{part}-{version}.dist-info"
        return write(folder / "METADATA", f"Name: transformer_engine_{part}\nVersion: {version}\n")

    add("cu12", "2.20.2")
    stale = add("torch", "2.10.0")
    assert "transformer-engine-torch 2.10.0" in healthy.doctor().evidence("backend-incomplete")
    stale.unlink()
    add("torch", "2.20.2")
    assert healthy.doctor().ids() == []


@pytest.mark.parametrize(
    ("version", "library", "cublas", "fault", "remedy"),
    [
        ("2.21.0", "cu13", "13.1.0.3", "calls cuBLAS 13.2", "2.10.0"),
        ("2.10.0", "cu12", "13.1.0.3", "library is for CUDA 12", "2.10.0"),
        ("2.6.0", "cu13", "13.4.1.1", "made for 2.9 or later", "2.21.0"),
    ],
)
def test_a_transformer_engine_that_does_not_fit(healthy, version, library, cublas, fault, remedy):
    write(healthy.packages / "torch/__init__.py")
    write(healthy.packages / "torch/version.py", "cuda: Optional[str] = '13.0'\n")
    write(healthy.packages / "transformer_engine/__init__.py")
    versions = {"transformer_engine": version, f"transformer_engine_{library}": version, "nvidia_cublas": cublas}
    for name, number in versions.items():
        write(healthy.packages / f"{name}-{number}.dist-info/METADATA", f"Name: {name}\nVersion: {number}\n")
    finding = healthy.doctor(PYTHONPATH=f"{healthy.packages}:{healthy.env['PYTHONPATH']}").finding("backend-version")
    assert any(fault in line for line in finding["evidence"])
    assert f"transformer-engine[pytorch,core_cu13]=={remedy}" in finding["command"]


def test_the_backend_in_use_is_named(healthy):
    def summary(**settings):
        return healthy.doctor(**settings).finding("layer-backend")["summary"]

    assert "or set MCOMPAT_BACKEND=torch" in summary()
    assert summary(MCOMPAT_BACKEND="torch").endswith("runs on mcompat's torch backend.")
    healthy.install("transformer-engine==2.10.0")
    assert summary().endswith("runs on transformer-engine 2.10.0.")


def test_backends_built_without_their_extensions(healthy):
    for file in ("apex/__init__.py", "flash_attn/__init__.py", "flash_attn/flash_attn_interface.py", "amp_C.so"):
        write(healthy.packages / file, "\n")
    report = healthy.doctor()
    assert "fused_weight_gradient_mlp_cuda" in report.evidence("backend-incomplete", "apex")
    assert "amp_C" not in report.evidence("backend-incomplete", "apex")
    assert "flash_attn_2_cuda" in report.evidence("backend-incomplete", "flash-attn")


def test_ascend(healthy):
    mindspeed = write(healthy.folder / "MindSpeed/mindspeed/__init__.py").parent.parent
    with_mindspeed = f"{mindspeed}:{healthy.env['PYTHONPATH']}"
    assert healthy.doctor(PYTHONPATH=with_mindspeed).finding("ascend-incomplete", "torch-npu")

    report = healthy.install("torch-npu==2.6.0").doctor()
    assert report.finding("ascend-incomplete", "mindspeed")
    assert report.finding("requirement-unmet", "torch-npu: torch")["severity"] == "error"

    report = healthy.doctor(PYTHONPATH=with_mindspeed)
    assert "torch_npu; import mindspeed.megatron_adaptor" in report.finding("ascend-import-order")["command"]
    assert "backend-missing" not in report.ids("note")


def test_settings(healthy):
    healthy.env["MCOMPAT_DISABLE"] = "rotary-keyword"
    report = healthy.doctor()
    assert report.code == 1 and "did you mean 'rotary-keywords'" in report.evidence("bad-setting")
    healthy.paste(report.finding("bad-setting"))
    assert healthy.doctor(MCOMPAT_DEVICE="cpu").finding("cpu-device")


def test_the_automatic_switch_without_its_pth_file(healthy, row):
    assert healthy.doctor(MCOMPAT_AUTO="1").ids() == ["auto-inactive"]
    assert row.doctor(MCOMPAT_AUTO="1").ids() == []


def test_verl_on_a_transformers_that_lacks_a_name_it_imports(healthy):
    write(healthy.packages / "verl/__init__.py")
    write(healthy.packages / "verl/trainer/sft_trainer.py")
    write(healthy.packages / "transformers/__init__.py")
    for source, is_wall in (("class Qwen2VLCausalLMOutputWithPast: ...", False), ("class Qwen2VLModel: ...", True)):
        write(healthy.packages / "transformers/models/qwen2_vl/modeling_qwen2_vl.py", source)
        finding = healthy.doctor(MCOMPAT_DEVICE="cpu").finding("entry-point-blocked")
        assert ("which this transformers lacks" in str(finding)) == is_wall
