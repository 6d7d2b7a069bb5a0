"""`megatron.training`, and tokenizers."""

FILES = (
    "tokenizer_names",
    "arguments",
    "flags",
    "vocab_padding",
    "dataset_helpers",
    "null_tokenizer",
    "without_gpu_stack",
    "run_config",
    "entry_points",
    "script_names",
)
