"""Layer specs, linear layers and norms."""

FILES = (
    "without_apex",
    "softmax_without_apex",
    "helpers",
    "star_imports",
    "spec_keywords",
    "layer_keywords",
    "partial_specs",
    "fc1_stride",
    "spec_normalization",
    "torch_norm",
    "uninitialized",
    "fp32_residual",
    "output_gate",
    "latent_gradients",
    "cp_comm_list",
    "latent_defaults",
    "cross_entropy",
    "attention_sinks",
    "fused_loss_precision",
)
