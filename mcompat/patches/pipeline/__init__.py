FILES = ("vp_stage", "pp_rank")
