"""The data-parallel wrappers, and the reduction of gradients."""

FILES = (
    "fsdp_class",
    "main_grad_attr",
    "ddp_fields",
    "strided_reduce",
    "expert_average",
    "tied_bucket",
    "tied_fusion",
)
