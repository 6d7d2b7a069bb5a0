"""The files under Megatron's tests/unit_tests that say something on one CPU rank and need no download."""

_FOLDERS = {
    "": "optimizer optimizer_param_scheduler num_microbatches_calculator parallel_state process_groups_config",
    "models": "gpt_model base_embedding",
    "transformer": "attention attention_no_rope mlp module rope transformer_block transformer_layer utils"
    " multi_token_prediction relative_attention",
    "transformer/moe": "routers moe_layer sequential_mlp shared_experts token_dispatcher aux_loss",
    "tensor_parallel": "random initialization tensor_parallel_utils layers cross_entropy",
    "fusions": "torch_softmax swiglu_fusion bias_dropout_fusion",
    "dist_checkpointing": "mapping serialization torch_dist optimizer",
    "dist_checkpointing/models": "gpt_model mlp_glu",
    "distributed": "param_and_grad_buffer finalize_model_grads",
    "pipeline_parallel": "schedules",
    "inference": "scheduler common_inference_params",
    "inference/engines": "static_engine",
    "inference/model_inference_wrappers/gpt": "gpt_inference_wrapper",
    "inference/text_generation_controllers": "simple_text_generation_controller",
}

FILES = [f"{folder}/test_{name}.py".lstrip("/") for folder, names in _FOLDERS.items() for name in names.split()]
