"""Every patch, in the order of application: of two wrappers on one target, the later is the outer."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Iterator

from mcompat.engine import Patch

_FILES = (
    "device.cpu",
    "optional.triton",
    "optional.resiliency",
    "optional.apex",
    "optional.unified_memory",
    "optional.memory_saver",
    "optional.latent_without_te",
    "moved.helpers",
    "moved.renames",
    "moved.stand_ins",
    "moved.mtp_names",
    "moved.fsdp_class",
    "moved.model_type",
    "moved.initialize_arguments",
    "moved.split_queries",
    "moved.async_save",
    "moved.small_signatures",
    "moved.cp_batch",
    "moved.roll_tensor",
    "moved.training_arguments",
    "moved.training_flags",
    "moved.vocab_padding",
    "moved.star_imports",
    "moved.recompute_names",
    "config.transformer_fields",
    "config.mla_max_position",
    "config.picklable",
    "config.router_dtype",
    "config.recompute_modules",
    "config.optimizer_fields",
    "config.ddp_fields",
    "config.packed_seq_fields",
    "config.uneven_stages",
    "config.spec_keywords",
    "config.partial_specs",
    "config.shared_expert_gate",
    "config.router_keywords",
    "config.fc1_stride",
    "pipeline.global_virtual_rank",
    "pipeline.vp_stage_required",
    "pipeline.vp_stage",
    "pipeline.pp_rank",
    "pipeline.schedule_sizes",
    "groups.bundle_names",
    "groups.bundle_keywords",
    "groups.own_layers",
    "model.loss_mask",
    "model.padding_mask",
    "model.inference_context",
    "model.own_output_layer",
    "model.unused_keywords",
    "model.spec_normalization",
    "model.torch_norm",
    "model.router_without_te",
    "model.expert_width",
    "model.distributed_optimizer_without_te",
    "model.fresh_value_head",
    "rotary.keywords",
    "rotary.helper_group",
    "rotary.latent_default",
    "packed.attention",
    "packed.context_parallel",
    "packed.latent",
    "packed.fused",
    "packed.fused_rope",
    "packed.prediction",  # before mtp_without_labels, which skips the block where it cannot matter
    "optimizer.factory_keywords",
    "optimizer.conditions",
    "optimizer.overrides",
    "optimizer.twin_groups",
    "timers.step_arguments",
    "timers.old_module",
    "timers.no_sync",
    "upstream.offload_fp32",
    "upstream.expert_bias_mask",
    "upstream.mtp_without_labels",
    "upstream.mtp_without_te",
    "upstream.cp_loss_scale",
    "upstream.mla_softmax_scale",
    "checkpoint.write_item",
    "checkpoint.numpy_product",
    "checkpoint.shape_records",
    "checkpoint.plan_validator",
    "checkpoint.index_class",
    "checkpoint.harmless_types",
    "checkpoint.embedded_common",
    "checkpoint.adam_step",
    "checkpoint.sgd_momentum",
    "checkpoint.bucket_padding",
    "checkpoint.mixed_dtypes",
    "checkpoint.content_metadata",
    "checkpoint.optimizer_format",  # after content_metadata, whose keywords it uses
    "checkpoint.resume",
    "bridges.optional_imports",
    "bridges.mbridge_strict_loading",
    "bridges.mbridge_tied_embeddings",
    "bridges.mbridge_local_layers",  # after strict loading, which has to see the translated names
    "bridges.mbridge_llama_scaling",
    "bridges.mbridge_shared_expert_gate",
    "bridges.strict_loading",
    "bridges.load_arguments",
    "bridges.local_layers",
    "bridges.tied_critic",
    "bridges.rope_theta",
    "bridges.head_dim",
    "bridges.router_normalization",
    "bridges.ignored_config",
    "bridges.qwen3_vl_local_layers",
    "bridges.qwen3_vl_vision_output",
    "bridges.qwen3_vl_rotary",
    "bridges.qwen3_vl_loss_mask",
)


def _declared_in(file: str) -> Iterator[Patch]:
    module = importlib.import_module(f"mcompat.patches.{file}")
    for patch in getattr(module, "PATCHES", None) or (module.PATCH,):
        doc = inspect.cleandoc(patch.doc or module.__doc__ or "")
        yield dataclasses.replace(patch, doc=doc, subject=file.partition(".")[0])


PATCHES = tuple(patch for file in _FILES for patch in _declared_in(file))
