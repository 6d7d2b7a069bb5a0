"""The model of benchmarks/packed.py in Megatron and in transformers, and the ways to arrange its batch."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import silu
from torch.nn.utils.rnn import pad_sequence

LENGTHS = (2048, 1536, 1024, 1024, 768, 768, 512, 512)
# For each arrangement, what its sequences must have in common to share a padded micro-batch.
ARRANGEMENTS = {
    "one padded batch": lambda index, length: 0,
    "two length buckets": lambda index, length: length > 1024,
    "three length buckets": lambda index, length: (length > 1024) + (length > 768),
    "a bucket for each length": lambda index, length: length,
    "one by one": lambda index, length: index,
}


@dataclass(frozen=True)
class Shape:
    """Qwen3-0.6B with a 32k vocabulary."""

    layers: int = 28
    hidden: int = 1024
    heads: int = 16
    groups: int = 8
    channels: int = 128
    inner: int = 3072
    vocabulary: int = 32768
    shorten: int = 1

    def sequences(self, sets):
        generator = torch.Generator().manual_seed(0)
        return [
            torch.randint(self.vocabulary, (n // self.shorten,), generator=generator).cuda() for n in LENGTHS * sets
        ]

    def operations(self, sequences):
        """Matrix operations that forward and backward need: no padding, no masked scores, no recomputation."""
        layer = self.hidden * (2 * (self.heads + self.groups) * self.channels + 3 * self.inner)
        weights = self.layers * layer + self.hidden * self.vocabulary
        scores = self.layers * self.heads * self.channels
        return sum(6 * len(tokens) * (weights + scores * len(tokens)) for tokens in sequences)


def megatron_model(shape, dtype=torch.bfloat16, spec_of=None, **fields):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_query_groups=shape.groups,
        kv_channels=shape.channels,
        ffn_hidden_size=shape.inner,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        **fields,
    )
    spec = spec_of(config) if spec_of else get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    arguments = {"position_embedding_type": "rope", "rotary_base": 1000000, "share_embeddings_and_output_weights": True}
    return GPTModel(config, spec, shape.vocabulary, max(LENGTHS), **arguments).cuda().to(dtype)


def transformers_model(shape, attention):
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.groups,
        head_dim=shape.channels,
        intermediate_size=shape.inner,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.bfloat16).train()


def padded(shape, sequences, arrangement):
    """Micro-batches of `input_ids` and `position_ids`. Causal attention needs no mask for padding on the right."""
    buckets = {}
    for index, tokens in enumerate(sequences):
        buckets.setdefault(ARRANGEMENTS[arrangement](index, len(tokens) * shape.shorten), []).append(tokens)
    rows = [pad_sequence(bucket, batch_first=True) for bucket in buckets.values()]
    return [{"input_ids": ids, "position_ids": torch.arange(ids.shape[1]).cuda()[None]} for ids in rows]


def packed(sequences, parts=1):
    size = len(sequences) // parts
    return [
        {
            "input_ids": torch.cat(part)[None],
            "position_ids": torch.cat([torch.arange(len(tokens)) for tokens in part]).cuda()[None],
        }
        for part in (sequences[start : start + size] for start in range(0, len(sequences), size))
    ]


def packing(sequences):
    from megatron.core.packed_seq_params import PackedSeqParams

    lengths = [len(tokens) for tokens in sequences]
    bounds = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32).cuda()
    longest = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
    return PackedSeqParams(qkv_format="thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, **longest)


def megatron_step(model, batches, sequences=None):
    """Forward, loss and backward. With `sequences` the batch is packed, and its boundaries are new in every step."""
    length = 0 if sequences else max(batch["input_ids"].shape[1] for batch in batches)
    causal = torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda").triu(1)

    def step():
        model.zero_grad()
        for batch in batches:
            ids = batch["input_ids"]
            extra = {"attention_mask": causal[..., : ids.shape[1], : ids.shape[1]]}
            if sequences:
                extra = {"attention_mask": None, "packed_seq_params": packing(sequences)}
            model(**batch, **extra, labels=ids.roll(-1, 1)).mean().backward()

    return step


def transformers_step(model, batches):
    def step():
        model.zero_grad()
        for batch in batches:
            model(**batch, labels=batch["input_ids"]).loss.backward()

    return step
