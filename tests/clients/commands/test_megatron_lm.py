"""Megatron-LM's `pretrain_gpt.py`. It has no export, so transformers starts from the weights of its checkpoint."""

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from tests.clients import reference
from tests.clients.commands import chat, logs, pair

LENGTH, SAVED_AT, STEPS = 32, 3, 6
TOKENS = torch.randint(0, 24, (LENGTH * chat.BATCH * STEPS * 2 + 1,), generator=torch.Generator().manual_seed(0))


def write_dataset(prefix):
    import mcompat.auto  # noqa: F401, I001

    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.add_document(TOKENS, [len(TOKENS)])
    builder.finalize(f"{prefix}.idx")


def train(site, folder, output, *options):
    """The first step has a rate of 0, so the first checkpoint holds the initial weights."""
    common = f"""
        {reference.QWEN3_FLAGS} --init-method-std 0.1 --max-position-embeddings 64 --seq-length {LENGTH} --bf16
        --tokenizer-type NullTokenizer --vocab-size {reference.VOCABULARY - 1}
        --data-path {folder}/data --data-cache-path {folder}/{output}-index --split 100,0,0 --num-workers 0
        --micro-batch-size {chat.MICRO_BATCH} --global-batch-size {chat.BATCH} --train-iters {STEPS}
        --lr {chat.LR} --lr-decay-style constant --lr-warmup-iters 1 --weight-decay 0 --use-distributed-optimizer
        --eval-iters 0 --eval-interval 100 --log-interval 1 --tensorboard-dir {folder}/{output}-log
        --save {folder}/{output} --save-interval 1
    """
    script = f"{site.path['Megatron-LM']}/pretrain_gpt.py"
    site.run(pair.torchrun(script, *common.split(), *options), folder, CUDA_DEVICE_MAX_CONNECTIONS="1")
    return logs.losses(folder / f"{output}-log")


def in_transformers(checkpoint):
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if key.endswith("weight") and not key.startswith("optimizer")
    }
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    model = reference.model("Qwen3")
    weights = {
        "model.embed_tokens": state.pop("embedding.word_embeddings.weight"),
        "model.norm": state.pop("decoder.final_layernorm.weight"),
        "lm_head": state.pop("output_layer.weight"),
    }
    for index in range(model.config.num_hidden_layers):
        layer = {key.split(".", 3)[3].removesuffix(".weight"): value[index] for key, value in state.items()}
        qkv = layer["linear_qkv"].unflatten(0, (2, -1)).split([32, 16, 16], 1)
        parts = {
            **{f"self_attn.{name}_proj": part.flatten(0, 1) for name, part in zip("qkv", qkv, strict=True)},
            **dict(zip(("mlp.gate_proj", "mlp.up_proj"), layer["linear_fc1"].chunk(2), strict=True)),
            "self_attn.o_proj": layer["linear_proj"],
            "self_attn.q_norm": layer["q_layernorm"],
            "self_attn.k_norm": layer["k_layernorm"],
            "mlp.down_proj": layer["linear_fc2"],
            "input_layernorm": layer["linear_qkv.layer_norm_weight"],
            "post_attention_layernorm": layer["linear_fc1.layer_norm_weight"],
        }
        weights.update({f"model.layers.{index}.{name}": part for name, part in parts.items()})
    model.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    return model


def test_train_save_and_resume(tmp_path):
    write_dataset(tmp_path / "data")
    losses = train(pair.FIRST, tmp_path, "first")
    logs.go_back(tmp_path / "first", SAVED_AT)
    resumed = train(pair.SECOND, tmp_path, "second", "--load", tmp_path / "first")
    [order] = map(np.load, (tmp_path / "first-index").glob("*train-shuffle_index.npy"))
    rows = [(TOKENS[sample * LENGTH :][: LENGTH + 1], LENGTH) for sample in order.tolist()]
    steps = [rows[step * chat.BATCH :][: chat.BATCH] for step in range(STEPS)]
    expected = chat.train(in_transformers(tmp_path / "first" / "iter_0000001"), steps, warm_up=True)
    pair.check(losses, expected, resumed, SAVED_AT)
