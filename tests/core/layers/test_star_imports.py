import pytest

import mcompat
from tests.support.processes import patched, stock

# What verl's Qwen2.5-VL layers take from each module, and every release from 0.12 has there.
USED = {
    "attention": {"BaseInferenceContext", "Optional", "PackedSeqParams", "deprecate_inference_params"},
    "transformer_block": {"BaseInferenceContext", "Fp8Recipe", "WrappedTensor", "get_fp8_context"},
}


def star_import(module, skip=None):
    if skip:
        mcompat.apply(skip=skip)
    names = {}
    exec(f"from megatron.core.transformer.{module} import *", names)
    return {name: getattr(value, "__name__", None) for name, value in names.items()}


@pytest.mark.core("<0.13")
@pytest.mark.parametrize("module", USED)
def test_the_names_arrive_beside_the_published_ones(module):
    names = patched(star_import, module)
    assert names.keys() >= stock(star_import, module).keys()
    assert {name: names[name] for name in USED[module]} == {name: name for name in USED[module]}


@pytest.mark.core("<0.12")
@pytest.mark.parametrize("module", USED)
def test_symptom(module):
    assert not USED[module] & stock(star_import, module).keys()


@pytest.mark.core("<0.12")
def test_a_name_whose_own_patch_is_off_is_left_out():
    names = patched(star_import, "attention", skip="inference-context")
    assert USED["attention"] - names.keys() == {"BaseInferenceContext"}
