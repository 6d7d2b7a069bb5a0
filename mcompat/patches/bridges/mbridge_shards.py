"""mbridge cannot split or join some weights.

- Experts are gathered over the wrong ranks unless their tensor parallelism equals that of the other layers.
- The down projections of latent attention are exported twice over where each tensor-parallel rank holds them whole.
- A config whose `head_dim` is null, as transformers writes Mixtral's, is a `TypeError`.

It can go when mbridge's wheel has these fixes.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE


def join(original: Function) -> Function:
    import torch

    def _weight_merge_across_tp(self: Any, name: str, parts: Any, param: Any) -> Any:
        ranks, config = self.mpu, self.config
        if "mlp.experts.linear_fc" in name:
            if len(parts) != ranks.etp_size:
                parts = [torch.empty_like(param) for _ in range(ranks.etp_size)]
                torch.distributed.all_gather(parts, param.detach(), group=ranks.etp_group)
            with attribute(ranks, "tp_size", ranks.etp_size):
                return original(self, name, parts, param)
        if len(parts) > 1 and name.endswith(("linear_q_down_proj.weight", "linear_kv_down_proj.weight")):
            rows = config.q_lora_rank if "linear_q_" in name else config.kv_lora_rank + config.qk_pos_emb_head_dim
            if len(param) == rows:
                corrected(PATCH.id, "the down projections of latent attention would be exported once for each rank")
                return parts[0]
        return original(self, name, parts, param)

    return _weight_merge_across_tp


def with_head_dim(original: Function) -> Function:
    def convert(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.hf_config, "head_dim", 0) is not None:
            return original(self, *args, **kwargs)
        with attribute(self.hf_config, "head_dim", self.config.kv_channels):
            return original(self, *args, **kwargs)

    return convert


PATCH = Patch(
    id="mbridge-shards",
    symptom="AssertionError in _weight_merge_across_tp, while exporting experts",
    when=MBRIDGE,
    kind="correction",
    actions=[
        wrap(f"{BRIDGE}._weight_merge_across_tp", join, confirm=mentions("etp_size")),
        wrap(f"{BRIDGE}._weight_to_hf_format", with_head_dim, confirm=mentions("head_dim")),
        wrap(f"{BRIDGE}._weight_to_mcore_format", with_head_dim, confirm=mentions("head_dim")),
    ],
)
