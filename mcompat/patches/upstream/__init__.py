FILES: tuple[str, ...] = (
    "offload_fp32",
    "expert_bias_mask",
    "mtp_without_labels",
    "mtp_without_te",
    "cp_loss_scale",
    "mla_softmax_scale",
)
