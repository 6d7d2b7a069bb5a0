"""The oracle of the sweep of gradients is transformers' model, where transformers has one."""

import pytest
import torch

from mcompat.versions import installed
from tests.support.processes import fresh
from tests.sweep import oracle, problem
from tests.sweep.cells import cell

RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "decoder.layers": "model.layers",
    "output_layer": "lm_head",
    "self_attention": "self_attn",
    "linear_proj": "o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.router": "block_sparse_moe.gate",
    "mlp.experts": "block_sparse_moe.experts",
}


FAMILIES = [("llama", ()), ("qwen3", ["qk-norm"])]
if installed("transformers").version < "5":  # later, the experts are one tensor
    FAMILIES.append(("mixtral", ["allgather"]))


def in_their_layout(tensors):
    for name, tensor in tensors.items():
        for ours, theirs in RENAMED.items():
            name = name.replace(ours, theirs)
        gate, up, down = ("w1", "w3", "w2") if "experts" in name else ("gate_proj", "up_proj", "down_proj")
        if "linear_qkv" in name:
            parts = tensor.view(problem.GROUPS, -1, problem.HIDDEN).split([8, 4, 4], 1)
            for kind, part in zip("qkv", parts, strict=True):
                yield name.replace("linear_qkv", f"{kind}_proj"), part.flatten(0, 1)
        elif "linear_fc1" in name:
            yield from zip((name.replace("linear_fc1", half) for half in (gate, up)), tensor.chunk(2), strict=True)
        else:
            yield name.replace("linear_fc2", down), tensor


def compare(family, options):
    import transformers

    case = cell(*options)
    batch, ours = problem.global_batch(case), oracle.step(case)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=problem.VOCABULARY,
        hidden_size=problem.HIDDEN,
        intermediate_size=problem.WIDTH,
        num_hidden_layers=case.layers,
        num_attention_heads=problem.HEADS,
        num_key_value_heads=problem.GROUPS,
        head_dim=problem.HIDDEN // problem.HEADS,
        rms_norm_eps=1e-5,
        rope_theta=10000.0,
        num_local_experts=problem.EXPERTS,
        num_experts_per_tok=problem.TOP_K,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    weights = {name: problem.weight(name, gradient.shape) for name, gradient in ours["gradients"].items()}
    model.load_state_dict(dict(in_their_layout(weights)))
    loss = torch.nn.functional.cross_entropy(model(batch.tokens).logits.transpose(1, 2), batch.labels)
    loss.backward()
    assert loss.item() == pytest.approx(ours["loss"], rel=1e-6)
    for name, gradient in in_their_layout(ours["gradients"]):
        assert (model.get_parameter(name).grad - gradient).norm() < 1e-5 * gradient.norm(), name


@pytest.mark.slow
@pytest.mark.core(">=0.16,<0.17")  # one row is enough: no Megatron is involved
@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_loss_and_gradients(family, options):
    fresh(compare, family, options)
