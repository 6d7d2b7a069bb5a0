FILES = ("triton", "resiliency", "apex", "unified_memory", "memory_saver")
