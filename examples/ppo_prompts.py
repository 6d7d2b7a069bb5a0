"""The PPO example's prompts. A model that sees, such as Qwen3-VL, gets a picture of noise before each."""

import inspect

import torch

PROMPTS = ["Yesterday I", "The best thing about the sea is", "My neighbour told me that", "Once upon a time,"]
GRIDS = [(1, 4, 4), (1, 2, 6), (1, 6, 4)]  # frames, and patches down and across


def sees(config):
    return hasattr(config, "vision_config")


def prompt_rows(tokenizer, count):
    return tokenizer([PROMPTS[index % len(PROMPTS)] for index in range(count)]).input_ids


def make_prompts(model, tokenizer, count):
    """The keywords for transformers' `generate`, and those among them that hold the pictures."""
    config, rows = model.config, prompt_rows(tokenizer, count)
    if not sees(config):
        return tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(model.device), {}
    vision, grids = config.vision_config, torch.tensor([GRIDS[index % len(GRIDS)] for index in range(count)])
    start, image, end = config.vision_start_token_id, config.image_token_id, config.vision_end_token_id
    widths = (grids.prod(1) // vision.spatial_merge_size**2).tolist()
    rows = [[start, *[image] * width, end, *row] for width, row in zip(widths, rows, strict=True)]
    pixels = torch.randn(
        int(grids.prod(1).sum()), vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    )
    images = {"pixel_values": pixels.to(model.device, model.dtype), "image_grid_thw": grids.to(model.device)}
    prompts = {**tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(model.device), **images}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        prompts["mm_token_type_ids"] = (prompts["input_ids"] == image).int()
    # In a reply, these would announce a picture that is not there.
    return {**prompts, "suppress_tokens": [start, image, config.video_token_id]}, images
