"""The keywords `model_comm_pgs`, `grad_comm_pgs` and `grad_finalize_pgs` of 0.13 and 0.14 became `pg_collection`.

Models, layers, attention, MoE modules, DDP, the optimizer factory, the schedules and `finalize_model_grads` accept
all four on every release. A collection is passed on under the old names, and old bundles are merged into one
collection. Where the release has no keyword at all, as everywhere on 0.11 and 0.12, it works on the default groups:
a bundle of groups with the same members is accepted, and any other is refused.

It can go when 0.14 is no longer supported and frameworks use only the new name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, Patch, lacks_parameter, wrap

_KEYWORDS = ("pg_collection", "model_comm_pgs", "grad_comm_pgs", "grad_finalize_pgs")

# Module, names, the first release on which they take a bundle, and the releases that have them.
_TABLE = [
    ("models.gpt.gpt_model", "GPTModel", "0.14", ""),
    ("models.common.language_module.language_module", "LanguageModule", "0.14", ""),
    ("transformer.transformer_block", "TransformerBlock", "0.13", ""),
    ("transformer.transformer_layer", "TransformerLayer", "0.13", ""),
    ("transformer.attention", "Attention SelfAttention CrossAttention", "0.13", ""),
    ("transformer.dot_product_attention", "DotProductAttention", "0.13", ""),
    ("transformer.multi_latent_attention", "MultiLatentAttention MLASelfAttention", "0.13", ""),
    ("transformer.multi_token_prediction", "MultiTokenPredictionBlock MultiTokenPredictionLayer", "0.14", ">=0.12"),
    ("transformer.moe.moe_layer", "BaseMoELayer MoELayer", "0.13", ""),
    ("transformer.moe.router", "Router TopKRouter", "0.13", ""),
    ("transformer.moe.experts", "SequentialMLP TEGroupedMLP", "0.13", ""),
    ("transformer.moe.experts", "GroupedMLP", "0.13", "<0.17"),
    ("transformer.moe.shared_experts", "SharedExpertMLP", "0.13", ""),
    ("transformer.moe.token_dispatcher", "MoEAllGatherTokenDispatcher MoEAlltoAllTokenDispatcher", "0.13", ""),
    ("transformer.moe.moe_utils", "track_moe_metrics", "0.16", "<0.16"),
    ("distributed.distributed_data_parallel", "DistributedDataParallel", "0.13", ""),
    ("distributed.finalize_model_grads", "finalize_model_grads", "0.14", ""),
    ("optimizer", "get_megatron_optimizer", "0.14", ""),
    ("pipeline_parallel.schedules", "forward_backward_no_pipelining", "0.14", ""),
    ("pipeline_parallel.schedules", "forward_backward_pipelining_with_interleaving", "0.14", ""),
    ("pipeline_parallel.schedules", "forward_backward_pipelining_without_interleaving", "0.14", ""),
]


def accept_bundles(callee: str, since: str) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        from mcompat.patches.groups.impl.keywords import KEYWORDS, accepted_by, translate

        accepted = accepted_by(original)
        foreign = KEYWORDS - accepted

        def with_old_names(*args: Any, **kwargs: Any) -> Any:
            if not foreign.isdisjoint(kwargs):
                translate(kwargs, accepted, callee, since)
            return original(*args, **kwargs)

        # Only the current name is advertised.
        def with_new_name(*args: Any, pg_collection: Any = None, **kwargs: Any) -> Any:
            if pg_collection is not None or not foreign.isdisjoint(kwargs):
                kwargs["pg_collection"] = pg_collection
                translate(kwargs, accepted, callee, since)
            return original(*args, **kwargs)

        return with_old_names if "pg_collection" in accepted else with_new_name

    return make


def _action(module: str, name: str, since: str, range_: str) -> Action:
    target = f"megatron.core.{module}:{name}" + (".__init__" if name[0].isupper() else "")
    return wrap(target, accept_bundles(name, since), needed=lacks_parameter(*_KEYWORDS), when={"megatron-core": range_})


_ACTIONS = [_action(module, name, since, range_) for module, names, since, range_ in _TABLE for name in names.split()]

PATCH = Patch(
    id="group-bundle-keywords",
    symptom="TypeError: TransformerLayer.__init__() got an unexpected keyword argument 'model_comm_pgs'",
    when={"megatron-core": ">=0.11"},
    actions=_ACTIONS,
    covers=[f"{action.target.removesuffix('.__init__')}({keyword})" for action in _ACTIONS for keyword in _KEYWORDS],
)
