"""Real vLLM and SGLang, from their makers' wheels, on a CPU."""

from __future__ import annotations

from pathlib import Path

import nox

from matrix import environments, run
from mcompat.versions.table import ENGINE_RELEASES, Stack

# The torch that both engines pin.
_STACK = Stack("engines", python="3.12", torch="2.11.0", numpy="2.3")
_ENGINES = [f"{name}=={release}" for name, release in ENGINE_RELEASES.items()]
# These declare torch, so they go in without their dependencies.
_OVER_TORCH = [
    *("torchvision==0.26.0", "compressed-tensors==0.15.0.1", "xgrammar==0.2.0", "accelerate==1.12.0"),
    *("peft==0.18.1", "tensordict==0.10.0", "torchdata==0.11.0", "mbridge==0.15.1"),
]
# What the engines, the bridges and verl import on a CPU. The engines' pins of each other's dependencies conflict.
_LIGHT = [
    *(
        "transformers==5.8.1",
        f"numpy=={_STACK.numpy}.*",
        "ray==2.61.0",
        "aiohttp",
        "anthropic",
        "apache-tvm-ffi==0.1.9",
    ),
    *("blake3", "cachetools", "cbor2", "cloudpickle", "codetiming", "datasets", "depyf==0.20.0", "dill", "diskcache"),
    *("fastapi", "gguf", "hydra-core", "ijson", "importlib-metadata", "IPython", "lark==1.2.2", "llguidance<1.4"),
    *("lm-format-enforcer==0.11.3", "loguru", "mcp", "mistral-common", "model-hosting-container-standards", "msgspec"),
    *("numba==0.65.0", "openai", "openai-harmony", "orjson", "outlines-core==0.2.14", "partial-json-parser", "pillow"),
    *("prometheus-client", "prometheus-fastapi-instrumentator", "protobuf", "py-cpuinfo", "pybase64", "pydantic"),
    *("pylatexenc", "python-json-logger", "python-multipart", "pyvers<0.2", "pyzmq", "requests", "scipy"),
    *("sentencepiece", "setproctitle", "tiktoken", "uvicorn", "uvloop", "watchfiles"),
]


_CORE, _BRIDGE = "0.19.2", "megatron-bridge==0.6.2"
_VERL_CORES = ["0.13.1", "0.16.1", _CORE, "0.21.0"]


def environment(core: str) -> Path:
    wheels = [*([_BRIDGE] if core == _CORE else []), "verl==0.7.1"]
    layers = [
        environments.layer("engines-wheels", _STACK.python, ["--no-deps", *_ENGINES]),
        environments.layer("engines-over-torch", _STACK.python, ["--no-deps", *_OVER_TORCH]),
        environments.layer("engines", _STACK.python, _LIGHT),
    ]
    return environments.row(f"engines-{core}", _STACK, [f"megatron-core=={core}", *wheels], layers)


@nox.session(tags=["full"])
def rollout(session: nox.Session) -> None:
    """mcompat.rollout, its page and the PPO example with real vLLM and SGLang."""
    run.pytest(session, environment(_CORE), "tests/rollout", "--ignore=tests/rollout/test_verl.py")


@nox.session(tags=["full"])
@nox.parametrize("version", _VERL_CORES, ids=_VERL_CORES)
def verl_ppo(session: nox.Session, version: str) -> None:
    """verl's `main_ppo` with Ray and a vLLM server."""
    run.pytest(session, environment(version), "tests/rollout/test_verl.py")
