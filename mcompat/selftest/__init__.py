"""One train/rollout program with no version branch, and the harness that runs it."""
