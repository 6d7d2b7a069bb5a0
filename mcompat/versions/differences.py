"""Numbers that differ between releases for one program. No patch changes them by default; the doctor lists them."""

from __future__ import annotations

from typing import NamedTuple


class Difference(NamedTuple):
    """`when` is the range of megatron-core releases on which `summary` is true."""

    id: str
    when: str
    summary: str
    remedy: str


DIFFERENCES = (
    Difference(
        "cp-loss-never-scaled",
        "<0.12",
        "Under context parallelism the loss is never multiplied by the group's size; "
        "from 0.12 it is for a loss function that returns two values.",
        "Return three values from the loss function, which 0.11 and 0.13 on treat alike.",
    ),
    Difference(
        "cp-loss-always-scaled",
        ">=0.12,<0.13",
        "Under context parallelism a loss function that returns three values has its loss multiplied by the "
        "group's size; on every other release it does not.",
        "Set calculate_per_token_loss=True, or divide the loss by the context-parallel size on this release.",
    ),
    Difference(
        "mla-mscale-old",
        "<0.14",
        "MLA scales attention by `mscale`, and `mscale` and `mscale_all_dim` default to 0.707; "
        "from 0.14 it scales by `mscale_all_dim`, and they default to 1.0 and 0.0.",
        "Pass both fields. Releases agree when the two are equal or rotary_scaling_factor is 1.",
    ),
    Difference(
        "mla-mscale-new",
        ">=0.14",
        "MLA scales attention by `mscale_all_dim`, and `mscale` and `mscale_all_dim` default to 1.0 and 0.0; "
        "before 0.14 it scaled by `mscale`, and both defaulted to 0.707.",
        "Pass both fields. Releases agree when the two are equal or rotary_scaling_factor is 1.",
    ),
)
