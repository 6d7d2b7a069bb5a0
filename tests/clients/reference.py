"""Tiny Hugging Face models, and the copy of their weights into a Megatron model."""

import copy
import zlib

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

VOCABULARY = 128

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_YARN = {"type": "yarn", "factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.0}
ARCHITECTURES = {
    "Llama": {},
    "Qwen2": {},
    "Qwen3": {"head_dim": 16},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen2Moe": {**_EXPERTS, "shared_expert_intermediate_size": 40},
    "Qwen3Moe": {**_EXPERTS, "head_dim": 16, "norm_topk_prob": True},
    "DeepseekV3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 2,
        "num_nextn_predict_layers": 0,
        "rope_scaling": {**_YARN, "original_max_position_embeddings": 16},
    },
}
# The same Qwen3 on Megatron's command line.
QWEN3_FLAGS = """
    --num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --kv-channels 16 --swiglu
    --group-query-attention --num-query-groups 2 --qk-layernorm --disable-bias-linear --normalization RMSNorm
    --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 500 --untie-embeddings-and-output-weights
    --attention-dropout 0 --hidden-dropout 0
"""


def config(architecture):
    fields = {**_SIZES, **copy.deepcopy(ARCHITECTURES[architecture]), "architectures": [f"{architecture}ForCausalLM"]}
    return getattr(transformers, f"{architecture}Config")(**fields)


def model(architecture):
    """Every weight is random, norms and biases too, so that one left out changes the result."""
    built = getattr(transformers, f"{architecture}ForCausalLM")(config(architecture))
    for name, weight in built.state_dict().items():
        weight.copy_((random(name, weight.shape) + ("norm" in name)).bfloat16())  # verl loads through bf16
    return built


def random(name, shape):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def save(architecture, folder):
    """A model folder with a tokenizer, as a framework expects one."""
    model(architecture).save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder)
    return str(folder)


def adamw(built, lr, weight_decay):
    """As Megatron sets it up: norms and biases do not decay."""
    groups = [
        {"params": [weight for weight in built.parameters() if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in built.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr)
