"""Checkpoints that real TransformerEngine wrote on a GPU, resumed here on the CPU."""

import io
import pickle
import warnings
from dataclasses import replace

import pytest
import torch

from mcompat.distcp import extra_state
from mcompat.distcp.stored import Checkpoint
from tests.checkpoints import job, published
from tests.support.processes import patched

ORDINARY = {"precision": None, "fused": False, "format": None}


def resumed_with_warnings(here, folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = job.resumed(here, folder, **options)
    return record, any("FP8 scales" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("0.16.1-te-remainders-as-floats", {}, id="floats"),
        *(
            pytest.param(name, changes, marks=pytest.mark.ci(*releases), id=label)
            for label, name, changes, releases in (
                ("floats-to-ordinary", "0.16.1-te-remainders-as-floats", {**ORDINARY, "te": False}, ("0.14", "0.16")),
                ("flattened", "0.14.0-te-remainders", {"te": False}, ("0.11", "0.21")),
                ("flattened-to-ordinary", "0.14.0-te-remainders", ORDINARY, ("0.14", "0.19")),
                ("buckets", "0.21.0-te-remainders-in-buckets", {}, ("0.13", "0.21")),
                ("buckets-to-ordinary", "0.21.0-te-remainders-in-buckets", ORDINARY, ("0.17",)),
                ("experts", "0.16.1-te-experts", {}, ("0.12", "0.20")),
                ("experts-to-local", "0.16.1-te-experts", {"te": False}, ("0.15",)),
                ("fp8", "0.18.2-te-fp8", {"fp8": False}, ("0.14", "0.18")),
                ("fp8-to-local", "0.18.2-te-fp8", {"fp8": False, "te": False}, ("0.16",)),
            )
        ),
    ],
)
def test_the_state_is_what_the_gpu_had(name, changes, tmp_path):
    folder, expected = published.unpack(name, tmp_path)
    saved = published.WITH_TE[name]
    options = {} if saved.fp8 else {"strict": "raise_all"}
    record, is_warned = patched(resumed_with_warnings, replace(saved, **changes), folder, **options)
    tensors = record["before"]["tensors"]
    if saved.moe:  # Megatron's own layers give this norm its fused name even before experts
        tensors = {key.replace(".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm."): v for key, v in tensors.items()}
    assert published.digest({"tensors": tensors}) == expected["digest"]
    assert record["before"]["steps"] == expected["steps"]
    assert record["losses"] == pytest.approx(expected["losses"], rel=2e-2 if saved.fp8 else 5e-3)
    assert is_warned == saved.fp8


@pytest.mark.ci("0.14", "0.21")
def test_its_buckets_are_refused_by_layers_in_another_order(tmp_path):
    name = "0.21.0-te-remainders-in-buckets"
    here = replace(published.WITH_TE[name], te=False)
    assert "lie in another order" in patched(job.resumed_or_refused, here, published.unpack(name, tmp_path)[0])


def fp8_history(folder):
    class Anything:
        def __init__(self, *args):
            pass

    class WithoutRecipes(pickle.Unpickler):
        def find_class(self, module, name):
            return Anything if "transformer_engine" in module else super().find_class(module, name)

    checkpoint = Checkpoint(folder)
    key = extra_state.stored(checkpoint)["decoder.layers.mlp.linear_fc1._extra_state"]
    (state,) = torch.load(io.BytesIO(checkpoint.objects[key].read()))
    assert b"safe_load_from_bytes" in state.numpy().tobytes()
    return WithoutRecipes(io.BytesIO(state.numpy().tobytes())).load()["amax_history_fwd"]


@pytest.mark.ci("0.11", "0.15", "0.16")
def test_its_fp8_state_unpickles(tmp_path):
    history = patched(fp8_history, published.unpack("0.18.2-te-fp8", tmp_path)[0])
    assert history.shape[0] == 4
    assert history[-1, 0] > 0  # the largest input of the last step before the save
