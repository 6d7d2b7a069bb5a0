"""LoRA is trained, merged, exported and saved. peft is the reference where it is installed: `nox -s bridges_lora`."""

import pytest
import torch
import transformers

import mcompat
from mcompat.versions import installed, matches
from tests.bridges.drivers import Driver, error_of, export, forward, run, start
from tests.bridges.test_saving import weights_in
from tests.support import processes

RATE = 0.05
SHARING_A = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "fc1", "up_proj": "fc1"}


def adapted(checkpoint, **layout):
    from megatron.bridge.peft.lora import LoRA

    start(**layout)
    driver, lora = Driver(checkpoint.path), LoRA(dim=4, alpha=8)
    chunks = lora(driver.build(), training=True)
    torch.manual_seed(torch.distributed.get_rank())
    for name, parameter in chunks[0].named_parameters():
        if "adapter" in name:
            parameter.data.normal_(std=0.1)
    return driver, lora, chunks


def merge_and_export(checkpoint, folder, **layout):
    driver, _, chunks = adapted(checkpoint, **layout)
    logits, exported = forward(chunks, checkpoint.inputs), export(driver, chunks)
    driver.save(chunks, folder)
    if matches(">=0.5", "megatron-bridge"):  # which merges only in an export
        return logits, exported, logits
    from megatron.bridge.peft.lora import LoRAMerge

    LoRAMerge()(chunks, training=False)
    for name, parameter in chunks[0].named_parameters():
        if "adapter" in name:
            parameter.data.zero_()
    return logits, exported, forward(chunks, checkpoint.inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "layout",
    [pytest.param({}, marks=pytest.mark.slow), {"tp": 2}, pytest.param({"pp": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_merged_model_has_the_logits_of_the_adapted_one(checkpoint, tmp_path, layout):
    saved = checkpoint("qwen3")
    logits, exported, merged = run(merge_and_export, saved, tmp_path, ranks=2 if layout else 1, **layout)[-1]
    assert (logits - saved.logits).abs().max() > 0.1
    assert_close(merged, logits)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**saved.inputs).logits, logits)
    assert all(torch.equal(weights_in(tmp_path)[name], weight) for name, weight in exported)


def on_megatrons_mocks(checkpoint, folder):
    """As on a GPU without TransformerEngine, where the torch backend is off."""
    mcompat.apply(skip="torch-backend")
    return merge_and_export(checkpoint, folder)[0]


@pytest.mark.ci("0.16")
def test_without_transformer_engines_classes(checkpoint, tmp_path):
    saved = checkpoint("qwen3")
    logits = processes.fresh(on_megatrons_mocks, saved, tmp_path, distributed=True, env={"MCOMPAT_DEVICE": "cpu"})
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**saved.inputs).logits, logits)


def loss_of(logits):
    return logits.square().sum() / 100


def train_one_step(checkpoint, folder, **layout):
    driver, lora, chunks = adapted(checkpoint, **layout)
    driver.bridge.save_hf_adapter(chunks, folder / "before", lora, show_progress=False)
    tokens = checkpoint.inputs["input_ids"]
    # Each rank has a part of the vocabulary, and the loss is a sum over it.
    loss_of(chunks[0].train()(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)).backward()
    for parameter in chunks[0].parameters():
        if parameter.requires_grad:
            parameter.data -= RATE * parameter.grad
    driver.bridge.save_hf_adapter(chunks, folder / "after", lora, show_progress=False)
    return forward(chunks, checkpoint.inputs)


if installed("peft"):

    @pytest.mark.parametrize("ranks", [1, 2])
    def test_a_step_and_the_saved_adapter_equal_pefts(checkpoint, tmp_path, ranks):
        import peft

        saved = checkpoint("llama")
        logits = run(train_one_step, saved, tmp_path, ranks=ranks, tp=ranks)[-1]
        before, after = (
            peft.PeftModel.from_pretrained(
                transformers.AutoModelForCausalLM.from_pretrained(saved.path), tmp_path / name, is_trainable=True
            )
            for name in ("before", "after")
        )
        assert_close(after(**saved.inputs).logits, logits)
        shared = {}  # Megatron's fused layers have one A
        for name, module in before.named_modules():
            parent, _, leaf = name.rpartition(".")
            if leaf in SHARING_A:
                first = shared.setdefault((parent, SHARING_A[leaf]), module)
                module.lora_A.default.weight = first.lora_A.default.weight
        start_logits = before(**saved.inputs).logits
        loss_of(start_logits).backward()
        torch.optim.SGD([parameter for parameter in before.parameters() if parameter.requires_grad], RATE).step()
        assert (start_logits - logits).abs().max() > 0.1
        assert_close(before(**saved.inputs).logits, logits)


def canonical_error(checkpoint):
    from megatron.bridge.peft.canonical_lora import CanonicalLoRA

    start()
    chunks = CanonicalLoRA(dim=4, target_modules=["linear_q", "linear_k", "linear_v"])(Driver(checkpoint.path).build())
    return error_of(forward, chunks, checkpoint.inputs)


if matches("<0.3", "megatron-bridge"):

    def test_adapters_that_would_reach_the_wrong_heads_are_refused(checkpoint):
        assert "wrong heads" in run(canonical_error, checkpoint("llama"))


def vision_lora():
    from megatron.bridge.peft.lora import VLMLoRA

    return VLMLoRA(dim=4).dim


def test_the_vision_adapter_that_verl_imports_works_or_is_refused():
    if matches(">=0.3", "megatron-bridge"):
        assert processes.patched(vision_lora) == 4
    else:
        with pytest.raises(mcompat.UnsupportedError, match=r"VLMLoRA .* megatron-bridge 0\.3"):
            processes.patched(vision_lora)


def from_settings(**more):
    from megatron.bridge.peft.utils import create_peft

    lora = create_peft({"type": "lora", "rank": 4, "alpha": 8, "merge": False, **more}, dtype=torch.bfloat16)
    return type(lora).__name__, lora.dim, lora.alpha, lora.lora_dtype, create_peft({"rank": 0})


@pytest.mark.core(">=0.17")
def test_an_adapter_from_a_frameworks_settings():
    assert processes.patched(from_settings) == ("LoRA", 4, 8, torch.bfloat16, None)


@pytest.mark.core(">=0.17,<0.18")
@pytest.mark.parametrize("setting", [{"normalize_moe_lora": True}, {"share_expert_adapters": False}])
def test_a_later_bridges_adapter_setting_is_refused(setting):
    with pytest.raises(mcompat.UnsupportedError, match=rf"{next(iter(setting))}=.* megatron-bridge 0\.5"):
        processes.patched(from_settings, **setting)
