"""Tiny transformers models, saved with the results that Megatron has to reproduce."""

import json
from typing import NamedTuple

import huggingface_hub
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY, LENGTH, THETA = 128, 16, 1234.0
IMAGE, VISION_START = 120, 122

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,  # not the hidden size over the heads
    "max_position_embeddings": 64,
    "rope_theta": THETA,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
_VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class Checkpoint(NamedTuple):
    path: str
    inputs: dict
    logits: torch.Tensor
    hidden: torch.Tensor  # what the output layer is given
    weights: dict


def _model(family, tied, config):
    fields = {**_TEXT, **(_MOE if "moe" in family else {}), "tie_word_embeddings": tied, **config}
    if isinstance(fields.get("rope_scaling"), str):
        fields["rope_scaling"] = json.loads(fields["rope_scaling"])
    if family != "qwen3_vl":
        eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # SDPA leaves out the cap on scores
        config = transformers.AutoConfig.for_model(family, **fields)
        return transformers.AutoModelForCausalLM.from_config(config, **eager)
    fields["rope_scaling"] = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tokens = {"image_token_id": IMAGE, "video_token_id": IMAGE + 1, "vision_start_token_id": VISION_START}
    tokens["vision_end_token_id"] = VISION_START + 1
    whole = transformers.Qwen3VLConfig(text_config=fields, vision_config=_VISION, tie_word_embeddings=tied, **tokens)
    return transformers.Qwen3VLForConditionalGeneration(whole)


def _inputs(family):
    tokens = torch.randint(100, (2, LENGTH))
    if family != "qwen3_vl":
        return {"input_ids": tokens}
    tokens[:, 2], tokens[:, 3:7] = VISION_START, IMAGE
    grids = torch.tensor([[1, 4, 4], [1, 2, 8]])
    return {"input_ids": tokens, "pixel_values": torch.randn(32, 3 * 2 * 4 * 4), "image_grid_thw": grids}


def measure(model, path, inputs):
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    extra = {}
    if "pixel_values" in inputs and int(transformers.__version__[0]) >= 5:
        extra["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    with torch.no_grad():
        logits = model.eval()(**inputs, **extra).logits
    return Checkpoint(str(path), inputs, logits, seen[0], load_file(f"{path}/model.safetensors"))


def download(name):
    """A real checkpoint, in fp32."""
    path = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    text = "The capital of France is Paris, and the capital of Italy is Rome."
    inputs = {"input_ids": transformers.AutoTokenizer.from_pretrained(path)(text, return_tensors="pt").input_ids}
    saved = measure(transformers.AutoModelForCausalLM.from_pretrained(path).float(), path, inputs)
    return saved._replace(weights={name: weight.float() for name, weight in saved.weights.items()})


def save(folder, family, tied=False, without=(), seed=0, **config):
    """`without` names weights to leave out of the file. A `rope_scaling` is given as JSON."""
    torch.manual_seed(seed)
    model = _model(family, tied, config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Random norms too: one left at its default of ones would go unnoticed.
            parameter.normal_(1 if "norm" in name and name.endswith("weight") else 0, 0.2)
    model.save_pretrained(folder)
    saved = measure(model, folder, _inputs(family))
    if without:
        kept = {name: weight.clone() for name, weight in saved.weights.items() if name not in without}
        saved = saved._replace(weights={name: weight.clone() for name, weight in saved.weights.items()})
        save_file(kept, f"{folder}/model.safetensors", metadata={"format": "pt"})
    return saved
