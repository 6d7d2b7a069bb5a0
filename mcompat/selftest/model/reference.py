"""What transformers computes for a model folder, in fp32 on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

KEPT = 64  # how many of the last positions are compared
_LONGEST = 4096 + KEPT


def load(folder: Path, trust_remote_code: bool) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    name = (config.architectures or [""])[0]
    options: dict[str, Any] = {"attn_implementation": "eager", "output_loading_info": True}
    options["dtype" if hasattr(config, "dtype") else "torch_dtype"] = torch.float32
    if (loader := getattr(transformers, name, None)) is None:
        loader, options["trust_remote_code"] = transformers.AutoModelForCausalLM, trust_remote_code
    model, found = loader.from_pretrained(folder, **options)
    if lacking := sorted(map(str, [*found["missing_keys"], *found["mismatched_keys"]])):
        raise AssertionError(f"transformers finds no fitting weight in {folder} for {', '.join(lacking[:10])}")
    return getattr(model, "thinker", model).eval()


def tokens_for(model: Any) -> torch.Tensor:
    """Random text, longer than a sliding window of up to 4096."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    length = min(KEPT, getattr(config, "max_position_embeddings", None) or KEPT)
    if isinstance(window, int) and length // 2 < window <= _LONGEST - KEPT:
        length = window + KEPT
    # The upper half has the tokens that stand for images.
    return torch.randint(config.vocab_size // 2, (1, length - length % 2), generator=torch.Generator().manual_seed(0))


def outputs(model: Any, tokens: torch.Tensor, progress: Callable[[int, int], None]) -> dict[str, Any]:
    """The logits and each layer's output, at the last positions."""
    count = model.config.get_text_config().num_hidden_layers
    layers: dict[int, torch.Tensor] = {}

    def keep(number: int, module: Any, args: Any, output: Any) -> None:
        layers[number] = (output[0] if isinstance(output, tuple) else output)[:, -KEPT:].clone()
        progress(number + 1, count)

    for name, stack in model.named_modules():
        if name.endswith("layers") and isinstance(stack, torch.nn.ModuleList) and len(stack) == count:
            for number, layer in enumerate(stack):  # those of a tower are not called
                layer.register_forward_hook(partial(keep, number))
    with torch.no_grad():
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    return {"tokens": tokens, "layers": layers, "logits": logits[:, -KEPT:].clone()}
