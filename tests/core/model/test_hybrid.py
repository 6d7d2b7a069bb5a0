"""The hybrid model under its old and new names. Its Mamba layers need a GPU, so the pattern has none."""

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import installed, matches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched

# Importing the specs needs triton, and before 0.13 mamba-ssm.
WHOLE = ">=0.13" if installed("triton") else "<0"


def logits_of(cls, **keywords):
    model = cls(models.config(), vocab_size=models.VOCABULARY, max_sequence_length=8, **keywords)
    return models.seed_weights(model)(**models.batch()).detach()


@example("hybrid-model-names", core=WHOLE)
def with_new_names(pattern="*-"):
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    return logits_of(HybridModel, hybrid_stack_spec=hybrid_stack_spec, hybrid_layer_pattern=pattern, vp_stage=None)


def under_both_names():
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    models.initialize()
    if matches("<0.17"):
        with pytest.raises(UnsupportedError, match=r"\*\|-.*0\.17"):
            with_new_names("*|-")
    return with_new_names(), logits_of(MambaModel, mamba_stack_spec=mamba_stack_spec, hybrid_override_pattern="*-")


@pytest.mark.core(WHOLE)
def test_both_names_build_one_model():
    assert torch.equal(*patched(under_both_names))
