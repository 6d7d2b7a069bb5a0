"""`torch.cuda` for one synchronous device that is really the CPU."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from types import SimpleNamespace
from typing import Any

import torch

from mcompat.engine import Journal
from mcompat.engine.actions import install_wrapper


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    """CPU work is done by the time a call returns, so there is never anything to wait for."""

    cuda_stream = 0
    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _answers() -> dict[str, Any]:
    """Each function of `torch.cuda` whose answer does not depend on its arguments."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    stream = Stream()
    return {
        **dict.fromkeys(("set_device", "set_stream", "synchronize", "empty_cache", "ipc_collect", "init")),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated")),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), stream),
        # False keeps torch itself, and code that asks, on their CPU paths.
        "is_available": False,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": "cpu",
        "get_device_capability": (0, 0),
        "get_device_properties": SimpleNamespace(
            name="cpu", major=0, minor=0, total_memory=memory, multi_processor_count=os.cpu_count()
        ),
        "mem_get_info": (memory, memory),
        "memory_stats": collections.defaultdict(int),
    }


def _generator_functions() -> dict[str, Any]:
    """Dropout on a CPU tensor draws from the CPU's generator, so that one has to play the device's too."""
    generator = torch.default_generator

    def seed(seed: int) -> None:
        generator.manual_seed(int(seed))

    return {
        "manual_seed": seed,
        "manual_seed_all": seed,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "set_rng_state": lambda new_state, device="cuda": generator.set_state(new_state),
    }


def _redirect(journal: Journal, module: Any, name: str, function: Any) -> None:
    install_wrapper(journal, module, name, lambda original: lambda *args, **kwargs: function(*args, **kwargs))


def install(journal: Journal) -> None:
    for name, answer in _answers().items():
        _redirect(journal, torch.cuda, name, lambda *args, _answer=answer, **kwargs: _answer)
    for name, function in _generator_functions().items():
        for module in (torch.cuda, torch.cuda.random):
            _redirect(journal, module, name, function)
        if not hasattr(torch.cpu, name):  # for frameworks that take `torch.cpu` as the device's module
            journal.set(torch.cpu, name, getattr(torch.cuda, name))
    for name in ("range_push", "range_pop", "mark"):
        _redirect(journal, torch.cuda.nvtx, name, lambda *args, **kwargs: 0)
    for name in ("__enter__", "__exit__"):
        _redirect(journal, torch.cuda.device, name, lambda *args: None)
    _redirect(journal, torch.cuda.device, "__init__", lambda self, device: None)
    journal.set(torch.cuda, "default_generators", (torch.default_generator,))
    journal.set(torch.cuda, "Event", Event)
    journal.set(torch.cuda, "Stream", Stream)
