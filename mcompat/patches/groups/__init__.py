"""Process groups, and bundles of them."""

FILES = (
    "helpers",
    "initialize_arguments",
    "bundle_names",
    "bundle_keywords",
    "own_layers",
)
