"""`python -m matrix.upstream_tests OUTCOMES CHOSEN`, in the folder that holds Megatron's tests package.

Appends `[test, error or null]` lines to OUTCOMES. CHOSEN holds a JSON list of tests or files, or null for all.
"""

import gc
import importlib
import json
import os
import sys
import warnings
from pathlib import Path

import pytest

from matrix.upstream_tests.files import FILES
from matrix.upstream_tests.outside import answer_imports
from matrix.upstream_tests.plugin import Plugin


def fit_to_one_rank():
    import torch
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from tests.unit_tests.test_utilities import Utils

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    initialize = Utils.initialize_model_parallel

    def with_sizes_of_one(*sizes, **options):
        return initialize(**{name: value for name, value in options.items() if not name.endswith("parallel_size")})

    Utils.initialize_model_parallel = staticmethod(with_sizes_of_one)
    specs.get_gpt_layer_with_transformer_engine_spec = specs.get_gpt_layer_local_spec


def main(outcomes, choice):
    warnings.simplefilter("ignore")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    chosen = json.loads(Path(choice).read_text())
    for name in ("mcompat.auto", "torch._dynamo", "megatron.core.models.gpt", "megatron.core.optimizer"):
        importlib.import_module(name)
    gc.freeze()
    for path in (f"tests/unit_tests/{file}" for file in FILES):
        if os.path.exists(path) and (chosen is None or any(test.startswith(path) for test in chosen)):
            if os.fork() == 0:  # the tests leave global state behind
                fit_to_one_rank()
                answer_imports()
                options = ["-q", "--noconftest", "--rootdir=.", f"--config-file={os.devnull}", "--tb=line"]
                os._exit(pytest.main([*options, "-pno:cacheprovider", "-Wignore", path], [Plugin(outcomes, chosen)]))
            os.wait()


main(*sys.argv[1:])
