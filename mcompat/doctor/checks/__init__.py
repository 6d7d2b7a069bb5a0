"""The checks that import nothing. Each takes the environment and yields findings."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mcompat.doctor.checks import (
    ascend,
    backends,
    engines,
    entry_points,
    fit,
    frameworks,
    installs,
    numbers,
    patches,
    requirements,
    transformer_engine,
    trees,
)
from mcompat.doctor.environment import Environment
from mcompat.doctor.records import Finding

CHECKS: tuple[Callable[[Environment], Iterable[Finding]], ...] = (
    trees.megatron_namespace,
    trees.megatron_trees,
    trees.later_path_changes,
    installs.package_metadata,
    installs.installed_files,
    fit.missing_packages,
    fit.tested_releases,
    fit.python_version,
    fit.torch_version,
    fit.bridge_pairs,
    fit.bridge_transformers,
    requirements.declared_requirements,
    requirements.declared_python,
    engines.rollout_engines,
    frameworks.verl,
    frameworks.slime,
    frameworks.ms_swift,
    frameworks.mcore_adapter,
    entry_points.entry_points,
    backends.layer_backend,
    backends.absent_backends,
    transformer_engine.parts,
    transformer_engine.version,
    backends.compiled_extensions,
    ascend.ascend_stack,
    patches.settings,
    numbers.differences_in_numbers,
)
