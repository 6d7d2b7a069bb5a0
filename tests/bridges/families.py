"""A tiny random model of each family in the installed bridge's registry, and its round trip.

`python -m tests.bridges.families [PATTERN [LAYOUT ...]]` records the verdicts for docs/families.md.
"""

import contextlib
import fcntl
import inspect
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from mcompat.selftest.layout import Layout
from mcompat.selftest.model.request import Request
from mcompat.selftest.model.stages import RoundTrip
from mcompat.versions import installed
from tests.bridges.drivers import BRIDGE, run

RECORD = Path(__file__).with_suffix(".json")
LAYOUTS = {"one rank": {}, "TP": {"tp": 2}, "PP": {"pp": 2}, "EP": {"dp": 2}}
EXACT, REFUSED, NOT_RUNNABLE, WRONG = "exact", "refused", "not runnable", "WRONG"

# Only sizes are set, and only where the family's config has the field. The test's inputs have 64 tokens.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 256,
    "hidden_size out_hidden_size output_dim d_model text_hidden_size": 32,
    "intermediate_size dense_intermediate_size encoder_ffn_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size": 24,
    "num_hidden_layers": 4,
    "depth encoder_layers": 2,
    "num_attention_heads num_heads encoder_attention_heads linear_num_value_heads": 4,
    "num_key_value_heads linear_num_key_heads": 2,
    "head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim": 16,
    "qk_rope_head_dim hidden_size_per_layer_input": 8,
    "q_lora_rank kv_lora_rank": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k": 4,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "mamba_d_ssm": 64,
    "mamba_n_heads mamba_num_heads": 4,
    "mamba_d_state ssm_state_size mamba_head_dim mamba_chunk_size": 16,
}
_SIZE_OF = {name: size for names, size in _SIZES.items() for name in names.split()}
_MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2]}
# What transformers' defaults leave out or contradict, by the type of a config or of one of its parts.
_NEEDED = {
    "deepseek_v2": {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 4},
    "deepseek_v3 glm4_moe_lite glm_moe_dsa glm5_next_text": {"num_key_value_heads": 4},
    "glm4_moe qwen3_moe": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2},
    "gemma4_text": {"global_head_dim": 16},
    "olmoe": {"num_key_value_heads": 4},
    "ministral3 mistral": {"head_dim": 16},
    "qwen2_5_vl_text qwen2_5_omni_text": {"rope_scaling": {**_MROPE, "mrope_section": [2, 1, 1]}},
    "qwen3_vl_text qwen3_vl_moe_text qwen3_omni_moe_text": {"head_dim": 16, "rope_scaling": _MROPE},
    "glm4v_text": {"partial_rotary_factor": 0.5, "rope_scaling": {**_MROPE, "mrope_section": [1, 1, 0]}},
    "glm4v_moe_text Glm4vMoe_text": {
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "head_dim": 16,
        "rope_scaling": {**_MROPE, "mrope_section": [2, 1, 1]},
    },
    "qwen3_5_text qwen3_5_moe_text": {"rope_scaling": {**_MROPE, "mrope_section": [1, 1, 0]}},
    "gemma3_text": {"num_hidden_layers": 6},  # its sixth layer is the first without a window
}
_NEEDED_BY = {name: fields for names, fields in _NEEDED.items() for name in names.split()}


def _registry():
    if BRIDGE == "mbridge":
        from mbridge import AutoBridge
    else:
        from megatron.bridge import AutoBridge
    return sorted(set(AutoBridge.list_supported_models()))


def registered():
    """Model types for mbridge, and class names for megatron-bridge."""
    return run(_registry)


def model_class(family):
    from transformers.models.auto import modeling_auto as auto

    name = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family) or auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(
        family
    )
    return getattr(transformers, name or family, None)


def _tiny_fields(default):
    accepted = inspect.signature(type(default).__init__).parameters
    values, fields = vars(default), {}
    for name in accepted:
        value, size = values.get(name, 0), _SIZE_OF.get(name)
        if size and value is not None and not (value == 1 and "group" in name):
            fields[name] = [size] * len(value) if isinstance(value, (list, tuple)) else size
        elif isinstance(value, transformers.PretrainedConfig):
            fields[name] = {"model_type": value.model_type, **_tiny_fields(value)}
        elif re.search("token_(id|index)$", name) and value and (not isinstance(value, int) or value > 127):
            fields[name] = 200 + len(fields)
    if "sliding_window" in accepted and values.get("sliding_window"):
        fields["sliding_window"] = 8
    if default.model_type == "siglip_vision_model":
        fields["vision_use_head"] = False  # as in every Gemma 3
    if "enable_audio_output" in accepted:
        fields["enable_audio_output"] = False  # the bridges take only the part that writes text
    if "deepstack_visual_indexes" in accepted:
        fields["deepstack_visual_indexes"] = [0]
    if "fullatt_block_indexes" in accepted:
        fields["fullatt_block_indexes"] = [1]
    if "vocab_size" in accepted:
        fields.update(_NEEDED_BY.get(default.model_type, {}))
    return json.loads(json.dumps(fields))


def save(folder, family, shard_size="1GB", **changes):
    """Every parameter is random, norms and biases too: one left at its default would go unnoticed."""
    cls = model_class(family)
    fields = _tiny_fields(cls.config_class())
    if family.startswith("Mistral3") and hasattr(
        transformers, "Ministral3Config"
    ):  # the only kind that the bridge builds
        fields["text_config"] = {"model_type": "ministral3", **_tiny_fields(transformers.Ministral3Config())}
    fields.get("text_config", fields).update(json.loads(json.dumps(changes)))
    torch.manual_seed(0)
    model = cls(cls.config_class(**fields))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_gain = "norm" in name and name.endswith("weight") and tensor.mean() > 0.5
                # Multiples of a power of two, which survive a bridge that stores a norm's weight minus one.
                tensor.normal_(1 if is_gain else 0, 0.05 if "correction_bias" in name else 0.2).mul_(
                    2**16
                ).round_().div_(2**16)
                if family.startswith("Gemma4") and name.endswith("q_norm.weight"):
                    # Its attention has no other scale. At 1, transformers' own fp32 is 5e-4 from its fp64.
                    tensor.div_(4)
                if "correction_bias" in name:
                    # Older transformers give the experts of an excluded group a score of 0, which beats a negative one.
                    tensor.abs_()
    model.save_pretrained(folder, max_shard_size=shard_size)
    return str(folder)


def _round_trip(path, scratch, layout):
    warnings.simplefilter("ignore")
    trip = RoundTrip(Request(path, BRIDGE, ep=layout.dp), layout, Path(scratch), lambda done, total: None)
    for stage in trip.stages.values():
        metrics = stage()
        assert metrics.get("difference", 0) < 1e-4, f"the logits differ by {metrics['difference']:.2g}"


def _summary(error, path):
    text = " ".join(str(error).replace(path, "").split())
    text = re.sub(r"^Megatron would compute .*? says: | (To [a-z ]+, call|Checkout|If they are not).*", "", text)
    return text if len(text) < 160 else f"{text[:157]}..."


def verdict(path, layout="one rank"):
    """One of the four verdicts, and the reason. A model that gives numbers is exact or wrong."""
    from mcompat import MCompatError

    ranks = Layout(**LAYOUTS[layout])
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run(_round_trip, path, scratch, ranks, ranks=ranks.ranks)
        except Exception as error:
            trace, reason = str(error.__cause__), _summary(error, path).replace(scratch, "")
            print(trace)
            if isinstance(error, AssertionError) and re.search("differ|is exported|is saved|no fitting", reason):
                return WRONG, reason
            if isinstance(error, MCompatError) and not re.search("in transformers|is not installed", reason):
                return REFUSED, reason
            return NOT_RUNNABLE, reason if isinstance(error, MCompatError) else f"{type(error).__name__}: {reason}"
    return EXACT, ""


def has_experts(path):
    fields = "num_experts|num_local_experts|n_routed_experts|moe_num_experts"
    return bool(re.search(rf'"({fields})": [1-9]', Path(path, "config.json").read_text()))


def verdicts(family, layouts=tuple(LAYOUTS)):
    """By layout. Two ranks are tried only where one is exact."""
    if model_class(family) is None:
        return {"one rank": (NOT_RUNNABLE, "this transformers has no such class")}
    found = {}
    with tempfile.TemporaryDirectory() as path:
        try:
            save(path, family)
        except Exception as error:
            return {"one rank": (NOT_RUNNABLE, f"no tiny model: {type(error).__name__}: {_summary(error, path)}")}
        for layout in layouts:
            if (layout != "EP" or has_experts(path)) and found.get("one rank", (EXACT,))[0] == EXACT:
                found[layout] = verdict(path, layout)
    return found


def release():
    return f"{BRIDGE} {installed(BRIDGE).version},"


def row():
    return f"{release()} core {installed('megatron-core').version}, transformers {transformers.__version__}"


def record(pattern="", *layouts):
    """With layouts of two ranks alone, they are added to the families that are recorded as exact."""
    for family in filter(re.compile(pattern).search, registered()):
        known = {}
        if layouts and "one rank" not in layouts:
            known = json.loads(RECORD.read_text())[row()][family]
            if known["one rank"][0] != EXACT:
                continue
        with contextlib.redirect_stdout(sys.stderr):
            found = {**known, **verdicts(family, layouts or LAYOUTS)}
        print(family, found, flush=True)
        with open(RECORD, "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            rows = json.load(file)
            rows.setdefault(row(), {})[family] = found
            lines = (
                ",\n".join(f"  {json.dumps(name)}: {json.dumps(part[name])}" for name in sorted(part))
                for _, part in sorted(rows.items())
            )
            file.seek(0)
            file.truncate()
            file.write(
                "{\n"
                + ",\n".join(f' "{name}": {{\n{text}\n }}' for name, text in zip(sorted(rows), lines, strict=True))
                + "\n}\n"
            )


if __name__ == "__main__":
    from tests.bridges import families  # the ranks find functions by their module's name

    families.record(*sys.argv[1:])
