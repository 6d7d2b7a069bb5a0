FILES = ("global_virtual_rank", "vp_stage_required", "vp_stage", "pp_rank", "schedule_sizes")
