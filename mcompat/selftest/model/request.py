"""What the user asked for, checked before any rank starts."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mcompat import hf_folder
from mcompat.errors import UsageError
from mcompat.versions import installed

BRIDGES = ("megatron-bridge", "mbridge")


class Request(NamedTuple):
    path: str
    bridge: str
    first_layers: int | None = None
    ep: int = 1
    trust_remote_code: bool = False


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    inner = (config.get(name) for name in ("thinker_config", "text_config", "llm_config"))
    part = next((part for part in inner if isinstance(part, dict)), None)
    return config if part is None else text_part(part)


def checked(path: str, bridge: str | None, first_layers: int | None, ep: int, trust_remote_code: bool) -> Request:
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir() or not (folder / hf_folder.CONFIG).exists() or find_spec("safetensors"):
        hf_folder.checked(folder)
    found = next((name for name in ([bridge] if bridge else BRIDGES) if installed(name)), None)
    if found is None or not installed("transformers"):
        raise UsageError(f"--model needs transformers and {bridge or ' or '.join(BRIDGES)} to be installed")
    config = hf_folder.read_json(folder / hf_folder.CONFIG)
    if config.get("quantization_config"):
        raise UsageError(f"{folder / hf_folder.CONFIG} is of a quantized model, which cannot come out as it went in")
    if first_layers is not None and first_layers < 1:
        raise UsageError(f"--first-layers must be 1 or more, not {first_layers}")
    return Request(str(folder), found, first_layers, ep, trust_remote_code)
