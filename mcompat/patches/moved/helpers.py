"""Small helpers that frameworks import from later releases."""

from mcompat.engine import Patch, alias
from mcompat.patches.moved._declare import backport, backported_module, names_in, on

_STAGE_HELPERS = "is_vp_first_stage is_vp_last_stage is_pp_first_stage is_pp_last_stage"
_FLAG = "set_experimental_flag is_experimental_enabled"
_FP8 = "correct_amax_history_if_needed get_fp8_context"
_MLA = "transformer.multi_latent_attention"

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
        covers=names_in("pipeline_parallel.utils", _STAGE_HELPERS),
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
        covers=names_in("config", f"{_FLAG} ENABLE_EXPERIMENTAL"),
    ),
    Patch(
        id="fp8-helpers",
        symptom="ModuleNotFoundError: No module named 'megatron.core.fp8_utils'",
        doc="""`fp8_utils` and `enums.Fp8Recipe` exist from 0.12. Without FP8, `get_fp8_context` and
        `correct_amax_history_if_needed` have nothing to do, as on later releases. The first refuses a config with FP8
        on, and the second FP8 parameters on TransformerEngine 1.x. It can go when 0.11 is no longer supported.""",
        when=on(">=0.11,<0.12"),
        actions=[backported_module("fp8_utils", helpers=_FP8), *backport("enums", "Fp8Recipe", "enums")],
        covers=names_in("fp8_utils", _FP8),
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
        id="apply-module",
        symptom="ModuleNotFoundError: No module named 'megatron.core.typed_torch'",
        doc="`typed_torch.apply_module` exists from 0.16. It is added, and can go when 0.15 is no longer supported.",
        when=on(">=0.11,<0.16"),
        actions=[backported_module("typed_torch", helpers="apply_module")],
        covers=names_in("typed_torch", "apply_module"),
    ),
]
