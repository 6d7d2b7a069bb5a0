"""The test matrix. The sessions are in matrix/; the releases come from mcompat/versions/table.py."""

import importlib
import pkgutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

# matrix/environments.py builds the environments, so that the rows can share one torch.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["ci"]

for module in pkgutil.iter_modules([str(ROOT / "matrix")]):
    importlib.import_module(f"matrix.{module.name}")
