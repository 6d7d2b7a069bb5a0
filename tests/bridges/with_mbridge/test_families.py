"""The faults of single families, and of mbridge's callbacks."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mcompat.versions import matches
from tests.bridges import families
from tests.bridges.drivers import Driver, assert_exported, error_of, export, forward, run, start
from tests.bridges.tiers import NEWEST
from tests.core.attention import batches

pytestmark = NEWEST


def frozen(checkpoint):
    from mbridge.utils.post_creation_callbacks import freeze_moe_router

    start()
    chunks = Driver(checkpoint.path).build(freeze_moe_router)
    return [name for name, parameter in chunks[0].named_parameters() if not parameter.requires_grad]


def test_freezing_the_router(checkpoint):
    assert run(frozen, checkpoint("qwen3_moe")) == [f"decoder.layers.{layer}.mlp.router.weight" for layer in (0, 1)]


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"rms_norm_eps": 1e-3}, "exact"),
        ({"q_lora_rank": None}, "exact"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.2}}, "exact"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8.0}}, "exact"),
        ({"num_experts_per_tok": 2}, "refused"),
        ({"norm_topk_prob": False}, "refused"),
    ],
)
def test_deepseek(tmp_path, changes, verdict):
    assert families.verdict(families.save(tmp_path, "deepseek_v3", **changes))[0] == verdict


def prediction_layer(path):
    class MimoConfig(transformers.Qwen2Config):
        model_type = "mimo"

    from mbridge import AutoBridge

    start()
    config = MimoConfig(**{**transformers.AutoConfig.from_pretrained(path).to_dict(), "model_type": "mimo"})
    config.num_nextn_predict_layers = 1
    driver = Driver(path)
    driver.bridge = AutoBridge.from_config(config, dtype=torch.float32)
    chunks = driver.build()
    return chunks[0].mtp.layers[0].eh_proj.weight.detach(), export(driver, chunks)


if matches(">=0.12"):

    def test_mimos_prediction_layer(checkpoint, tmp_path):
        saved, layer = checkpoint("qwen2"), "model.mtp_layers.0."
        weights = {name.replace("model.layers.0.", layer): weight.clone() for name, weight in saved.weights.items()}
        weights.update({f"{layer}{name}_layernorm.weight": torch.rand(32) for name in ("token", "hidden", "final")})
        weights.update({f"{layer}input_proj.weight": torch.randn(32, 64), **saved.weights})
        save_file(weights, tmp_path / "model.safetensors")
        transformers.AutoConfig.from_pretrained(saved.path).save_pretrained(tmp_path)
        projection, exported = run(prediction_layer, str(tmp_path))
        assert_exported(exported, weights)
        hidden, embedding = torch.randn(2, 32)  # MiMo's own code joins them in this order
        expected = weights[f"{layer}input_proj.weight"] @ torch.cat([hidden, embedding])
        torch.testing.assert_close(projection @ torch.cat([embedding, hidden]), expected)


def with_pictures(path, inputs):
    start()
    return forward(Driver(path).build(), {**inputs, "loss_mask": torch.ones_like(inputs["input_ids"])})


@pytest.mark.core(">=0.12")  # 0.11 refuses multimodal rope
@pytest.mark.parametrize("with_image", [False, True])
def test_qwen2_5_vl_with_a_video_under_the_newer_names(tmp_path, with_image):
    start_token, image, video = 151652, 151655, 151656  # which the bridge does not read from the config
    families.save(tmp_path, "qwen2_5_vl", vocab_size=video + 8)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.update({"vision_start_token_id": start_token, "image_token_id": image, "video_token_id": video})
    config.save_pretrained(tmp_path)
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(tmp_path).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    grid, pixels = torch.tensor([[1, 4, 4]]), torch.randn(2, 16, 3 * 2 * 14 * 14) / 10
    tokens = [5, *([start_token, *[image] * 4] * with_image), 6, start_token, *[video] * 4, 7]
    inputs = {"input_ids": torch.tensor([tokens]), "pixel_values_videos": pixels[0], "video_grid_thw": grid}
    if with_image:
        inputs.update(pixel_values=pixels[1], image_grid_thw=grid)
    # Without the kinds, transformers 5 numbers the pictures' tokens as text.
    kinds = (inputs["input_ids"] == image) + 2 * (inputs["input_ids"] == video)
    expected = model(**inputs, mm_token_type_ids=kinds).logits
    torch.testing.assert_close(run(with_pictures, str(tmp_path), inputs), expected, rtol=0, atol=1e-4)


def under_context_parallelism(path):
    start(cp=2)
    return forward(
        Driver(path).build(), {"input_ids": torch.arange(8)[None], "packed_seq_params": batches.params([8, 8])}
    )


@pytest.mark.core(">=0.12")
def test_qwen2_5_vl_refuses_context_parallelism(tmp_path):
    for error in run(error_of, under_context_parallelism, families.save(tmp_path, "qwen2_5_vl"), ranks=2):
        assert error.startswith("UnsupportedError: Context parallelism for Qwen2.5-VL")
