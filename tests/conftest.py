import contextlib
import gc
import os

import pytest

from mcompat._settings import SETTINGS

# Before torch loads: tests fork, and ranks share two cores.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NO_VCS_VERSION="1")
for _name in SETTINGS:
    os.environ.pop(_name, None)

# A gloo thread that preempts the sender spins on the sender's lock. Batch scheduling does not preempt on wake-up.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Importing torch and transformers makes millions of objects, and at the default a quarter of that time goes to the GC.
gc.set_threshold(200_000)

pytest.register_assert_rewrite("tests.support")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """Deselect, never skip, the tests for other releases: a skip fails the run."""
    from mcompat.versions import matches

    others = [item for item in items if not all(matches(mark.args[0]) for mark in item.iter_markers("core"))]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]
    for item in items:
        if not all(any(matches(f"=={series}.*") for series in mark.args) for mark in item.iter_markers("ci")):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["local", pytest.param("te", marks=pytest.mark.ci("0.11", "0.16", "0.21"))])
def each_spec(request, monkeypatch):
    """Run a test on Megatron's local layers, and again on TransformerEngine's spec from the torch backend."""
    monkeypatch.setenv("MCOMPAT_TEST_LAYERS", request.param)


def pytest_sessionfinish(session):
    gc.freeze()  # pytest and Python each collect several times on the way out
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped. Mark it `core(range)` or install what it needs.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
