"""When the backend is on, and what it leaves as it was."""

import importlib.util
import sys

import pytest

from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched


@example("torch-backend")
@example("te-spec-needs-backend")
def logits_of_the_spec():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    models.initialize()
    return models.gpt(spec=get_gpt_layer_with_transformer_engine_spec())(**models.batch())


def sightings():
    from megatron.core.extensions import transformer_engine
    from megatron.core.models.gpt import gpt_layer_specs

    logits_of_the_spec()
    with pytest.raises(ImportError):
        importlib.import_module("transformer_engine")
    found = sys.modules.get("transformer_engine"), importlib.util.find_spec("transformer_engine")
    return [*found, *(getattr(module, "HAVE_TE", False) for module in (transformer_engine, gpt_layer_specs))]


def test_nobody_is_told_that_te_is_installed():
    assert patched(sightings) == [None, None, False, False]
