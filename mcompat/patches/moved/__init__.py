FILES = (
    "helpers",
    "renames",
    "stand_ins",
    "mtp_names",
    "fsdp_class",
    "model_type",
    "initialize_arguments",
    "split_queries",
    "async_save",
    "small_signatures",
    "cp_batch",
    "roll_tensor",
)
