"""Enumerations that later releases define. The values match theirs."""

import enum

LayerType = enum.Enum("LayerType", "embedding loss encoder decoder mtp")


class Fp8Recipe(str, enum.Enum):
    delayed = "delayed"
    tensorwise = "tensorwise"
    mxfp8 = "mxfp8"
