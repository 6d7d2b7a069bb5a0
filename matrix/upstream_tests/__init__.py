"""Run the unit tests of one Megatron release on another. The tests come from a checkout."""
