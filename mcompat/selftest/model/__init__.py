"""`mcompat selftest --model`: a checkpoint goes through the installed bridge and is held against transformers."""
