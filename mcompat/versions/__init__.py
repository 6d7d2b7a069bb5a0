"""Ask which release will be imported, and what it has, without importing it."""

from mcompat.versions.features import FEATURES, has
from mcompat.versions.locate import Installed, installed
from mcompat.versions.ranges import matches

__all__ = ["FEATURES", "Installed", "has", "installed", "matches"]
