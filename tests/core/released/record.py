"""Describe mcompat's public surface, and store files with it.

`stored/` holds what 0.1.0 gave. To record a later release, install it beside megatron-core 0.11.0 and run
`MCOMPAT_DEVICE=cpu python record.py FOLDER`.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import mcompat
from mcompat import cli, versions

COMMANDS = ("selftest", "doctor", "patches", "scan", "checkpoint", "run")
HEAD = torch.linspace(-1, 1, 8)


def _parameters(value):
    with contextlib.suppress(TypeError, ValueError):
        for position, p in enumerate(inspect.signature(value).parameters.values()):
            place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else position
            yield f"({p.name} at {place})"
            if p.default is not p.empty:
                yield f"({p.name}={p.default!r})"


def _names():
    for module in (mcompat, versions):
        for name in module.__all__:
            value = getattr(module, name)
            bases = [f" is a {base.__name__}" for base in getattr(value, "__mro__", ())[1:-1]]
            yield from (f"{module.__name__}.{name}{detail}" for detail in ("", *bases, *_parameters(value)))
    yield from (f"feature {name}" for name in versions.FEATURES)


def _options(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _options(subparser, f"{command} {name}")
        else:
            for flag in action.option_strings:
                yield from (f"{command} {flag} {choice}".strip() for choice in action.choices or [""])


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        cli.main([*map(str, arguments)])
    return text.getvalue()


def _fields(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}={item}" if key == "schema" else f"{path}.{key}"
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")


def _json_fields(stored, checkpoint):
    from mcompat.selftest.launch import Report, StageResult

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "use.py").write_text("from megatron.core import absent")
        Path(folder, "broken.py").write_text("import megatron(")
        Path(folder, "empty.json").write_text(
            json.dumps({**json.loads((stored / "doctor.json").read_text()), "packages": []})
        )
        calls = {
            "doctor": ["doctor"],
            "compare": ["doctor", "--compare", stored / "doctor.json", Path(folder, "empty.json")],
            "patches": ["patches"],
            "scan": ["scan", folder, "--to", "0.16"],
            "inspect": ["checkpoint", "inspect", checkpoint],
        }
        for name, arguments in calls.items():
            found = _fields(json.loads(printed(*arguments, "--json")), f"json {name}")
            yield from (field for field in found if not re.search(r"\.(when|settings)\.", field))
    yield from _fields(dataclasses.asdict(Report({}, {}, True, stages=[StageResult("")])), "json selftest")


def surface(stored, checkpoint):
    """One line for each thing that a program may rely on, patch ids and variables aside."""
    lines = {*_names(), *_json_fields(stored, checkpoint)}
    for command in COMMANDS:
        importlib.import_module(f"mcompat.cli.{command}").configure(parser := argparse.ArgumentParser())
        lines.update(_options(parser, f"mcompat {command}"))
    return sorted(lines)


def critic():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, add_bias_linear=False)
    return mcompat.attach_value_head(GPTModel(config, get_gpt_layer_local_spec(), 8, 8, position_embedding_type="rope"))


def values(model):
    tokens = torch.arange(4)[None]
    return model.eval()(tokens, tokens, torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1)).flatten().tolist()


def _pickled_names():
    """The names under which pickle writes whatever mcompat hands to a program, itself or through Megatron."""
    from mcompat.engine.actions import load
    from mcompat.patches.manifest import PATCHES

    found = [getattr(module, name) for module in (mcompat, versions) for name in module.__all__]
    for action in (action for patch in PATCHES for action in patch.actions):
        for target in (action.target, *action.sources.values()):
            with contextlib.suppress(Exception):
                found.append(load(target))
    names = {
        f"{value.__module__}:{value.__qualname__}"
        for value in found
        if inspect.isfunction(value) or inspect.isclass(value)
    }
    return sorted(name for name in names if name.startswith("mcompat.") and "<locals>" not in name)


def _objects():
    from megatron.core.activations import squared_relu
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.optimizer import ParamKey
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import LayerType

    shape = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    return {
        "config": TransformerConfig(**shape, moe_router_dtype="fp64", activation_func=squared_relu),
        "layer_type": LayerType.decoder,
        "key": ParamKey(name="*.bias"),
        "context": StaticInferenceContext(2, 8),
        "head": critic().output_layer.__class__,
        "status": mcompat.PatchStatus("vp-stage", "applied", "why", True),
        "installed": versions.Installed("megatron-core", "0.11.0", "/opt"),
        "error": mcompat.UnsupportedError("why"),
    }


def record(stored):
    from megatron.core import dist_checkpointing

    model = critic()
    model.output_layer.value_weight.data.copy_(HEAD)
    mcompat.save_value_head(model, stored / "value_head.pt")
    (stored / "objects.pickle").write_bytes(pickle.dumps(_objects()))
    report = json.loads(re.sub(r'(?<=[" ])/[\w./-]+', "/opt/venv", printed("doctor", "--json")))
    (stored / "doctor.json").write_text(json.dumps({**report, "settings": {}}) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": 7}, folder)
        shutil.make_archive(stored / "checkpoint", "xztar", folder)
        facts = {"surface": surface(stored, folder), "pickled_names": _pickled_names(), "values": values(model)}
    (stored / "facts.json").write_text(json.dumps(facts, indent=0) + "\n")


if __name__ == "__main__":
    mcompat.apply()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    record(Path(sys.argv[1]))
