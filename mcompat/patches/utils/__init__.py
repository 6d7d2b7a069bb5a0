"""`megatron.core.utils` and its neighbours."""

FILES = (
    "helpers",
    "stand_ins",
    "cp_batch",
)
