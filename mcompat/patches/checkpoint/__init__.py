FILES: tuple[str, ...] = ("write_item", "numpy_product")
