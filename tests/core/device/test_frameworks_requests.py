"""What frameworks ask of the CPU device, beyond what Megatron does."""

import io

import torch

from tests.support.processes import patched


def load_on_the_first_cpu():
    torch.save(torch.arange(3), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location=torch.device("cpu", 0)).tolist()


def test_a_cpu_with_an_index_is_the_cpu():
    assert patched(load_on_the_first_cpu) == [0, 1, 2]


def offload():
    source = torch.arange(3.0)
    kept = source.cpu().pin_memory()
    source.zero_()
    return kept.tolist()


def test_a_pinned_tensor_is_a_copy():
    assert patched(offload) == [0, 1, 2]


def draw_twice():
    state, first = torch.cpu.get_rng_state(), torch.rand(3)
    torch.cpu.set_rng_state(state)
    return first, torch.rand(3)


def test_the_generator_can_be_saved_through_torch_cpu():
    assert torch.equal(*patched(draw_twice))
