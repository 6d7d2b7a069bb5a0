"""Pipeline stages and schedules."""

FILES = (
    "helpers",
    "split_queries",
    "uneven_stages",
    "global_virtual_rank",
    "vp_stage_required",
    "vp_stage",
    "pp_rank",
    "schedule_sizes",
    "cp_loss_scale",
    "two_ranks",
    "send_in_flight",
    "empty_microbatch",
    "rampup",
    "layout_repr",
)
