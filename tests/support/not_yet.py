"""Patches that have no example yet. Add nothing here."""

_IDS = """
cpu-device cp-batch-arguments transformer-config-fields picklable-config fsdp-class main-grad-attr-flag
ddp-config-fields training-args-legacy-grouped-gemm training-args-wandb-run-id vocab-padding-args recompute-helpers
recompute-modules without-apex-fusion star-import-names layer-spec-keywords partial-specs gated-fc1-stride
spec-normalization torch-norm-sequence-parallel moe-metrics-arguments moe-router-dtype shared-expert-gate
router-keywords sequential-expert-width expert-bias-padding-mask uneven-pipeline-stages global-virtual-rank
vp-stage-required vp-stage pp-rank schedule-sizes cp-loss-scale initialize-arguments group-bundle-names
group-bundle-keywords own-layer-keywords model-type-members forward-loss-mask forward-padding-mask own-output-layer
forward-unused-keywords fresh-value-head inference-context rotary-keywords apply-rotary-cp-group
apply-rotary-mla-default mla-without-te mla-max-position packed-seq-params-fields packed-attention
context-parallel-attention local-latent-attention fused-attention packed-fused-rope mla-softmax-scale mtp-names
roll-tensor local-attention-mtp mtp-tensor-parallel-gradient mtp-without-labels mtp-without-te optimizer-config-fields
distributed-optimizer-without-te optimizer-factory-keywords optimizer-conditions optimizer-config-overrides
twin-param-groups offload-fp32-parameters optimizer-step-timers timers-no-sync without-resiliency-ext async-save-names
save-strategy-version checkpoint-write-item checkpoint-numpy-product checkpoint-shape-records
checkpoint-plan-validator checkpoint-harmless-types checkpoint-embedded-common checkpoint-adam-step
checkpoint-sgd-momentum checkpoint-bucket-padding checkpoint-mixed-dtypes checkpoint-content-metadata
checkpoint-optimizer-format checkpoint-resume mbridge-strict-loading mbridge-tied-embeddings mbridge-local-layers
mbridge-llama-rope-scaling mbridge-shared-expert-gate megatron-bridge-strict-loading megatron-bridge-load-arguments
megatron-bridge-local-layers megatron-bridge-tied-critic mbridge-rope-theta megatron-bridge-rope-theta
megatron-bridge-head-dim mbridge-router-normalization megatron-bridge-router-normalization mbridge-ignored-config
megatron-bridge-ignored-config megatron-bridge-qwen3-vl-local-layers megatron-bridge-qwen3-vl-vision-output
mbridge-qwen3-vl-rotary megatron-bridge-qwen3-vl-rotary mbridge-qwen3-vl-loss-mask megatron-bridge-qwen3-vl-loss-mask
"""
NOT_YET = _IDS.split()
