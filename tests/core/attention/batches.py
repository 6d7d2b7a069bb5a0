"""Run sequences through a tiny GPT: packed, padded into rows, or one by one. Works on a GPU too."""

from itertools import accumulate

import torch

from tests.support import models

# A one-token and an empty sequence among them, and an empty one at each end.
LENGTHS = (0, 7, 1, 0, 12, 5, 0)
GROUPED = {"num_query_groups": 2, "kv_channels": 16}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def device():
    return torch.empty(0, device="cuda").device


def local_spec(**options):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec(**options)


def te_spec(**options):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    return get_gpt_layer_with_transformer_engine_spec(**options)


def build(kind="rope", layers=models.layer_spec, **fields):
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    arguments = {}
    if kind == "latent":
        shared = ("num_layers", "hidden_size", "num_attention_heads", "hidden_dropout", "attention_dropout")
        fields = {name: getattr(models.config(), name) for name in shared} | fields
        widths = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
        config = MLATransformerConfig(**{**widths, **fields}, add_bias_linear=False)
        spec = layers(multi_latent_attention=True)
    else:
        if kind == "mrope":
            fields.setdefault("mrope_section", [2, 3, 3])
        config = models.config(**{**GROUPED, **fields})
        spec = layers(qk_layernorm=config.qk_layernorm, num_experts=config.num_moe_experts)
        arguments["position_embedding_type"] = kind
    if kind == "yarn":
        yarn = {"rotary_scaling_factor": 4.0, "original_max_position_embeddings": 8, "beta_fast": 32.0}
        yarn |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "correction_range_round_to_int": True}
        for name, value in yarn.items():
            setattr(config, f"yarn_{name}", value)
    return models.gpt(config, spec, **arguments).to(device(), config.params_dtype)


def sequences(lengths=LENGTHS):
    """For each sequence, rows of tokens, three kinds of multimodal position, and each token's weight in the loss."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, models.VOCABULARY, (5, length), generator=generator).to(device()) for length in lengths]


def params(lengths, sizes=None, **fields):
    from megatron.core.packed_seq_params import PackedSeqParams

    def bounds(values):
        return torch.tensor(list(accumulate(values, initial=0)), dtype=torch.int32, device=device())

    defaults = {"qkv_format": "thd", "cu_seqlens_q": bounds(lengths), "cu_seqlens_kv": bounds(lengths)}
    defaults |= {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
    if sizes:
        defaults |= {"cu_seqlens_q_padded": bounds(sizes), "cu_seqlens_kv_padded": bounds(sizes)}
    return PackedSeqParams(**{**defaults, **fields})


def share(tensor, axis=-1):
    """This context-parallel rank's two chunks."""
    from megatron.core import parallel_state

    rank, ranks = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
    if ranks == 1:
        return tensor
    chunks = tensor.tensor_split(2 * ranks, axis)
    return torch.cat([chunks[rank], chunks[-1 - rank]], axis)


def _backward(model, rows, whole, mask=None, **keywords):
    """`rows` is [batch, 5, length], this rank's share of `whole`."""
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    positions = whole[:, 1:4].transpose(0, 1) if model.position_embedding_type == "mrope" else rows[:, 1]
    logits = gather_from_tensor_model_parallel_region(model(rows[:, 0], positions, mask, **keywords)).float()
    (logits.log_softmax(-1).gather(-1, rows[:, 1, :, None])[..., 0] * rows[:, 4] / 256).sum().backward()
    return logits.detach().cpu()


def _gradients(model):
    return {name: parameter.grad.float().cpu() for name, parameter in model.named_parameters()}


def one_by_one(model, lengths=LENGTHS):
    """Logits of all tokens, and each parameter's gradient."""
    logits = [_backward(model, rows[None], rows[None])[0] for rows in sequences(lengths) if rows.numel()]
    return torch.cat(logits), _gradients(model)


def packed(model, lengths=LENGTHS, multiple=1, mask=None, count_padding=False):
    """Logits of this rank's real tokens, the gradients, and those tokens' indices. `count_padding` is verl's way."""
    sizes = [length + -length % multiple for length in lengths]
    pad = [(0, size - length) for size, length in zip(sizes, lengths, strict=True)]
    slots = [torch.nn.functional.pad(rows, p) for rows, p in zip(sequences(lengths), pad, strict=True)]
    numbers = torch.arange(sum(lengths)).split(lengths)
    indices = torch.cat([share(torch.nn.functional.pad(n, p, value=-1)) for n, p in zip(numbers, pad, strict=True)])
    packing = params(sizes if count_padding else lengths, sizes if multiple > 1 else None)
    mine = torch.cat([share(slot) for slot in slots], -1)
    logits = _backward(model, mine[None], torch.cat(slots, -1)[None], mask, packed_seq_params=packing)[0]
    return logits[indices >= 0], _gradients(model), indices[indices >= 0]


def unpacked(model, length=8, mask=None):
    """The same for a batch of three rows."""
    whole = torch.stack(sequences([length] * 3))
    logits = _backward(model, share(whole), whole, mask)
    return logits.flatten(0, 1), _gradients(model), share(torch.arange(3 * length).view(3, length)).flatten()


def assert_same(results, expected, tolerance=2e-5):
    """`results` has an entry for each context-parallel rank. Their gradients add up."""
    assert sorted(torch.cat([indices for *_, indices in results]).tolist()) == list(range(len(expected[0])))
    for logits, _, indices in results:
        torch.testing.assert_close(logits, expected[0][indices], atol=tolerance, rtol=tolerance)
    total = {name: sum(gradients[name] for _, gradients, _ in results) for name in results[0][1]}
    torch.testing.assert_close(total, expected[1], atol=tolerance, rtol=tolerance)
