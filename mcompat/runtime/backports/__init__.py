"""Names that some megatron-core releases lack.

These modules load inside Megatron's own import, so they import Megatron only when a function is called.
"""
