import importlib

import pytest

from tests.support.processes import fresh


def builds(with_mcompat):
    """How often the compiler was called: after the import, and after each of two questions."""
    from torch.utils import cpp_extension

    calls = []

    def no_toolkit(name, **arguments):
        calls.append(name)
        raise OSError("no CUDA toolkit")

    cpp_extension.load_inline = no_toolkit
    if with_mcompat:
        importlib.import_module("mcompat.auto")
    context = importlib.import_module("megatron.core.inference.contexts.dynamic_context")
    assert cpp_extension.load_inline is no_toolkit
    counts = [len(calls)]
    for _ in range(2):
        assert not context.has_unified_memory
        counts.append(len(calls))
    return counts


@pytest.mark.core(">=0.15,<0.16")
@pytest.mark.parametrize(("with_mcompat", "expected"), [(False, [1, 1, 1]), (True, [0, 1, 1])])
def test_the_build_waits_for_first_use(with_mcompat, expected):
    assert fresh(builds, with_mcompat) == expected
