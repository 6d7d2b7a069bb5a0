"""Small helpers that frameworks import from later releases."""

from mcompat.engine import Patch, alias
from mcompat.patches.moved._declare import backport, backported_module, on

_STAGE_HELPERS = "is_vp_first_stage is_vp_last_stage is_pp_first_stage is_pp_last_stage"
_FLAG = "set_experimental_flag is_experimental_enabled"
_FP8 = "correct_amax_history_if_needed get_fp8_context"
_MLA = "transformer.multi_latent_attention"
_MOE, _TRACKER = "transformer.moe.moe_utils", "get_moe_layer_wise_logging_tracker"

PATCHES = [
    Patch(
        id="unwrap-model",
        symptom="ImportError: cannot import name 'unwrap_model' from 'megatron.core.utils'",
        doc="`utils.unwrap_model` exists from 0.14. It is added in full, and can go when 0.13 is no longer supported.",
        when=on(">=0.11,<0.14"),
        actions=backport("utils", "unwrap_model", "helpers"),
    ),
    Patch(
        id="group-helpers",
        symptom="ImportError: cannot import name 'get_tensor_model_parallel_group_if_none' from 'megatron.core.utils'",
        doc="""`utils.get_tensor_model_parallel_group_if_none`, `get_pg_rank` and `get_pg_size` exist from 0.13, and
        `get_pg_src_rank` from 0.16. They are added in full, and can go when 0.15 is no longer supported.""",
        when=on(">=0.11,<0.16"),
        actions=[
            *backport("utils", "get_tensor_model_parallel_group_if_none get_pg_rank get_pg_size", "helpers", "<0.13"),
            *backport("utils", "get_pg_src_rank", "helpers"),
        ],
    ),
    Patch(
        id="stage-helpers",
        symptom="ImportError: cannot import name 'is_vp_first_stage' from 'megatron.core.pipeline_parallel.utils'",
        doc="""`is_vp_first_stage`, `is_vp_last_stage`, `is_pp_first_stage` and `is_pp_last_stage` are in
        `pipeline_parallel.utils` from 0.14, and `schedules.get_schedule_table` exists from 0.12. They are added in
        full, and can go when 0.13 is no longer supported.""",
        when=on(">=0.11,<0.14"),
        actions=[
            backported_module("pipeline_parallel.utils", "<0.13", helpers=_STAGE_HELPERS),
            *backport("pipeline_parallel.utils", _STAGE_HELPERS, "helpers", ">=0.13"),
            *backport("pipeline_parallel.schedules", "get_schedule_table", "helpers", "<0.12"),
        ],
    ),
    Patch(
        id="experimental-flag",
        symptom="ImportError: cannot import name 'set_experimental_flag' from 'megatron.core.config'",
        doc="""`config.set_experimental_flag` and `is_experimental_enabled` exist from 0.13. On 0.12 they use the flag
        that Megatron reads; 0.11 gates nothing on it. They can go when 0.12 is no longer supported.""",
        when=on(">=0.11,<0.13"),
        actions=[
            backported_module("config", "<0.12", helpers=f"{_FLAG} ENABLE_EXPERIMENTAL"),
            *backport("config", _FLAG, "helpers", ">=0.12"),
        ],
    ),
    Patch(
        id="fp8-helpers",
        symptom="ModuleNotFoundError: No module named 'megatron.core.fp8_utils'",
        doc="""`fp8_utils` and `enums.Fp8Recipe` exist from 0.12. Without FP8, `get_fp8_context` and
        `correct_amax_history_if_needed` have nothing to do, as on later releases. The first refuses a config with FP8
        on, and the second FP8 parameters on TransformerEngine 1.x. It can go when 0.11 is no longer supported.""",
        when=on(">=0.11,<0.12"),
        actions=[backported_module("fp8_utils", helpers=_FP8), *backport("enums", "Fp8Recipe", "enums")],
    ),
    Patch(
        id="layer-helpers",
        symptom="ImportError: cannot import name 'deprecate_inference_params' from 'megatron.core.utils'",
        doc="""Frameworks' own layers import `deprecate_inference_params` and `WrappedTensor`, which exist from 0.12,
        and take other names from modules that hold them only from 0.12. They are added in full, and can go when 0.11
        is no longer supported.""",
        when=on(">=0.11,<0.12"),
        actions=[
            *backport("utils", "deprecate_inference_params WrappedTensor", "helpers"),
            *backport("transformer.attention", "deprecate_inference_params", "helpers"),
            *backport("transformer.transformer_block", "deprecate_inference_params WrappedTensor", "helpers"),
            *backport(_MLA, "deprecate_inference_params", "helpers"),
            alias(
                f"megatron.core.{_MLA}:gather_from_sequence_parallel_region",
                "megatron.core.tensor_parallel.mappings:gather_from_sequence_parallel_region",
            ),
            alias(
                "megatron.core.transformer.transformer_block:get_transformer_layer_offset",
                "megatron.core.transformer.transformer_layer:get_transformer_layer_offset",
            ),
        ],
    ),
    Patch(
        id="layer-type",
        symptom="ImportError: cannot import name 'LayerType' from 'megatron.core.transformer.enums'",
        doc="`transformer.enums.LayerType` exists from 0.13. It is added, and can go when 0.12 is no longer supported.",
        when=on(">=0.11,<0.13"),
        actions=backport("transformer.enums", "LayerType", "enums"),
    ),
    Patch(
        id="activations",
        symptom="ModuleNotFoundError: No module named 'megatron.core.activations'",
        doc="""`activations.squared_relu`, `quick_gelu` and `fast_gelu` exist from 0.14. They are added in full, and can
        go when 0.13 is no longer supported.""",
        when=on(">=0.11,<0.14"),
        actions=[backported_module("activations", layers="squared_relu quick_gelu fast_gelu")],
    ),
    Patch(
        id="nvtx-ranges",
        symptom="ImportError: cannot import name 'nvtx_range_push' from 'megatron.core.utils'",
        doc="""`utils.nvtx_range_push`, `nvtx_range_pop` and `configure_nvtx_profiling` exist from 0.13. They are added
        and, as there, mark ranges only once profiling is turned on. They can go when 0.12 is no longer supported.""",
        when=on(">=0.11,<0.13"),
        actions=backport("utils", "nvtx_range_push nvtx_range_pop configure_nvtx_profiling", "nvtx"),
    ),
    Patch(
        id="open-file",
        symptom="ImportError: cannot import name 'open_file' from 'megatron.core.msc_utils'",
        doc="""`msc_utils.open_file` exists from 0.13 to 0.18. It is added to the others, and goes through the
        multi-storage client where that is turned on. It can go when frameworks use `maybe_msc.open`.""",
        when=on(">=0.11"),
        actions=[
            backported_module("msc_utils", "<0.13", helpers="open_file"),
            *backport("msc_utils", "open_file", "helpers", ">=0.19"),
        ],
    ),
    Patch(
        id="window-attention-helper",
        symptom="ImportError: cannot import name 'is_layer_window_attention' from 'megatron.core.transformer.utils'",
        doc="""`transformer.utils.is_layer_window_attention` exists from 0.15. It is added in full, and can go when 0.14
        is no longer supported.""",
        when=on(">=0.11,<0.15"),
        actions=backport("transformer.utils", "is_layer_window_attention", "layers"),
    ),
    Patch(
        id="moe-helpers",
        symptom="ImportError: cannot import name 'get_tokens_per_expert_and_token_count'",
        doc="""`moe_utils.get_tokens_per_expert_and_token_count` exists from 0.16, and before 0.13
        `get_moe_layer_wise_logging_tracker` is in `parallel_state`. Both work in full from `moe_utils`, and can go when
        0.15 is no longer supported.""",
        when=on(">=0.11,<0.16"),
        actions=[
            *backport(_MOE, "get_tokens_per_expert_and_token_count", "layers"),
            alias(f"megatron.core.{_MOE}:{_TRACKER}", f"megatron.core.parallel_state:{_TRACKER}", when=on("<0.13")),
        ],
    ),
    Patch(
        id="apply-module",
        symptom="ModuleNotFoundError: No module named 'megatron.core.typed_torch'",
        doc="`typed_torch.apply_module` exists from 0.16. It is added, and can go when 0.15 is no longer supported.",
        when=on(">=0.11,<0.16"),
        actions=[backported_module("typed_torch", helpers="apply_module")],
    ),
]
