"""Ask which release will be imported, without importing it."""

from mcompat.versions.locate import Installed, installed
from mcompat.versions.ranges import matches

__all__ = ["Installed", "installed", "matches"]
