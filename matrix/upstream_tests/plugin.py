"""Stands in for Megatron's conftest.py, which downloads data. Fits its tests to one CPU rank, and records outcomes."""

import collections
import json
import signal

import pytest

_CASES = 3  # of each parametrised test
_SECONDS = 120
_UNSAFE = "test_oom_is_handled"  # it sizes its tensors from the host's memory


class Plugin:
    def __init__(self, outcomes, chosen):
        self.outcomes, self.chosen = outcomes, chosen

    def record(self, name, error):
        with open(self.outcomes, "a") as file:
            print(json.dumps([name, error]), file=file)

    @pytest.fixture(scope="session")
    def tmp_path_dist_ckpt(self, tmp_path_factory):
        return tmp_path_factory.mktemp("checkpoints")

    @pytest.fixture(scope="class")
    def tmp_dir_per_class(self, tmp_path_factory):
        return tmp_path_factory.mktemp("data")

    def pytest_collection_modifyitems(self, items):
        seen = collections.Counter()

        def wanted(item):
            if self.chosen is not None and item.nodeid.partition("::")[0] not in self.chosen:
                return item.nodeid in self.chosen
            seen.update([test := item.nodeid.partition("[")[0]])
            return seen[test] <= _CASES and _UNSAFE not in test

        items[:] = filter(wanted, items)
        for node in {node for item in items for node in item.listchain()}:
            node.own_markers[:] = [mark for mark in node.own_markers if not _asks_for_gpu(mark)]

    def pytest_runtest_logstart(self):
        signal.alarm(_SECONDS)  # ends this file's process; its remaining tests count as failed

    def pytest_collectreport(self, report):
        if report.failed:
            self.record(report.nodeid, _last_error(report))

    def pytest_runtest_logreport(self, report):
        if not report.passed or report.when == "call":
            self.record(report.nodeid, None if report.passed else _last_error(report))


def _asks_for_gpu(mark):
    return mark.name == "skipif" and any(word in mark.kwargs.get("reason", "") for word in ("CUDA", "GPU"))


def _last_error(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    text = f"{crash.message} at {crash.path}:{crash.lineno}" if crash else str(report.longrepr).strip().splitlines()[-1]
    return " ".join(text.split())
