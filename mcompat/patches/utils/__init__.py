"""`megatron.core.utils` and its neighbours."""

FILES = (
    "helpers",
    "stand_ins",
    "later_names",
    "cp_batch",
    "nested_rng",
)
