FILES = ("helpers", "fsdp_class", "model_type", "initialize_arguments", "split_queries", "mtp_names", "stand_ins", "async_save")
