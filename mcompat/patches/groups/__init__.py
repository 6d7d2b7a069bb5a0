FILES = ("bundle_names", "bundle_keywords", "own_layers")
