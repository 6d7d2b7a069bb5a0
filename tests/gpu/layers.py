"""Models with TransformerEngine's layers, at sizes that cuDNN's attention takes."""

import torch

from mcompat.versions import matches
from tests.core.attention import batches

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
_SIZE = {"hidden_size": 128, "normalization": "RMSNorm", "gated_linear_unit": True}
_HEADS = {"kv_channels": 64, "qk_layernorm": True}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
_KINDS = {
    "rope": ("", _HEADS),
    "mrope": (">=0.12", {**_HEADS, "mrope_section": [8, 12, 12]}),
    "yarn": (">=0.15", _HEADS),
    "latent": ("", _LATENT),
}
KINDS = [kind for kind, (releases, _) in _KINDS.items() if matches(releases)]


def build(kind="rope", layers=batches.te_spec, **fields):
    fields = {**_SIZE, "activation_func": torch.nn.functional.silu, **_KINDS[kind][1], **fields}
    return batches.build(kind, layers, **fields)


def errors(results, expected):
    """The relative error of the logits, and of all gradients together. `results` are those of `batches.packed`."""
    logits = torch.cat([result[0] for result in results])
    wanted = expected[0][torch.cat([result[2] for result in results])]
    ours = torch.cat([sum(result[1][name] for result in results).flatten() for name in expected[1]])
    theirs = torch.cat([gradient.flatten() for gradient in expected[1].values()])
    return ((logits - wanted).norm() / wanted.norm()).item(), ((ours - theirs).norm() / theirs.norm()).item()
