"""Check source code against the API of each megatron-core release, importing neither.

sources finds the files, and reader reduces each to terms: the names that it defines and its uses of other names.
A world gives those terms their values on one release, from api (the wheels) and coverage (the manifest).
findings compares the worlds.
"""
