FILES: tuple[str, ...] = (
    "transformer_fields",
    "mla_max_position",
    "picklable",
    "router_dtype",
    "recompute_modules",
    "optimizer_fields",
    "ddp_fields",
    "packed_seq_fields",
)
