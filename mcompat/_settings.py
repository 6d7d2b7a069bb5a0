"""The MCOMPAT_* variables."""

OFF = ("", "0", "false", "no", "off")
