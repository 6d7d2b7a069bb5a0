"""One global batch must give one step, however it is split. docs/differences.md describes the method."""
