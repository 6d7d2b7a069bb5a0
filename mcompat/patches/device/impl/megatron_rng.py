"""Let Megatron's RNG tracker switch the states of the CPU's generator."""

from __future__ import annotations

import logging
from typing import Any

from mcompat.engine import Journal


def _is_not_shared_generator_notice(record: logging.LogRecord) -> bool:
    # With one generator for both, the CPU's state changes in every tracked region by design.
    return "CPU RNG state changed within GPU RNG context" not in str(record.msg)


def install(random: Any, journal: Journal) -> None:
    # torch would queue these calls until CUDA starts, which it never does.
    journal.set(random, "_lazy_call", lambda callback, **kwargs: callback())
    logger = logging.getLogger(random.__name__)
    logger.addFilter(_is_not_shared_generator_notice)
    journal.on_undo(lambda: logger.removeFilter(_is_not_shared_generator_notice))
