import os
import sys
from pathlib import Path

from tests.bridges.conftest import checkpoint as checkpoint

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import local_engines

local_engines.prepare()  # keeps the engines on loopback, in every process that the tests start
os.environ["RES_OPTIONS"] = "attempts:0"  # torch's store would ask the name server for the name of a loopback address
