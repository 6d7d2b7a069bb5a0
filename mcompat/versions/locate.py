"""Find the code that an import would load, and read its version, without importing it."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from mcompat.versions.table import CORE, MEGATRON_BRIDGE

_IMPORT_NAMES = {CORE: "megatron.core", MEGATRON_BRIDGE: "megatron.bridge", "ms-swift": "swift"}
_VERSION_FIELDS = ("MAJOR", "MINOR", "PATCH", "PRE_RELEASE")


class Installed(NamedTuple):
    """A package as an import would find it. `version` is None if neither its code nor its metadata says."""

    name: str
    version: str | None
    path: str


def import_name(package: str) -> str:
    return _IMPORT_NAMES.get(package, package.replace("-", "_"))


def installed(package: str = CORE) -> Installed | None:
    """The copy of `package` that is or would be imported, or None if there is none."""
    spec = find_spec(import_name(package))
    # A folder without `__init__.py`, such as one left by an uninstall, is not the package.
    if spec is None or not spec.origin or not spec.has_location:
        return None
    path = os.path.dirname(spec.origin) if spec.submodule_search_locations is not None else spec.origin
    return Installed(package, _version(package, path), path)


def find_spec(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but imports no parent package and wakes no import hook."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    path = _search_path(parent) if parent else None
    if parent and not path:
        return None
    for finder in sys.meta_path:
        if type(finder).__module__.startswith(("mcompat.", "wrapt.")) or not hasattr(finder, "find_spec"):
            continue
        try:
            spec = finder.find_spec(name, path)
        except KeyError:  # it found a folder without `__init__.py`, and looked its parent up in sys.modules
            spec = ModuleSpec(name, None)
            folders = (os.path.join(folder, name.rpartition(".")[2]) for folder in path or ())
            spec.submodule_search_locations = list(filter(os.path.isdir, folders))
        if spec is not None:
            return spec
    return None


def _search_path(package: str) -> Sequence[str]:
    if package in sys.modules:
        return list(getattr(sys.modules[package], "__path__", ()))
    spec = find_spec(package)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    if folders and spec and spec.origin and package == "megatron" and _extends_path(spec.origin):
        import pkgutil

        return pkgutil.extend_path(folders, package)
    return folders


def read_source(path: str) -> bytes:
    """A file of a package, which may lie in a zip archive on the path."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except NotADirectoryError:
        import zipimport

        try:
            return zipimport.zipimporter(os.path.dirname(path)).get_data(path)
        except (OSError, ImportError):
            raise FileNotFoundError(path) from None


def _extends_path(init: str) -> bool:
    """Whether an `__init__.py` makes its package a namespace in the old way."""
    try:
        return b"extend_path" in read_source(init)
    except OSError:
        return False


@functools.cache
def _version(package: str, path: str) -> str | None:
    if package == CORE:
        return source_version(path) or metadata_version(package, path)
    return metadata_version(package, path) or source_version(path)


def source_version(path: str) -> str | None:
    """The version that a Megatron package states in its `package_info.py`."""
    try:
        statements = ast.parse(read_source(os.path.join(path, "package_info.py"))).body
    except (OSError, SyntaxError, ValueError):
        return None
    values = {
        target.id: statement.value.value
        for statement in statements
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }
    major, minor, patch, pre_release = (values.get(field) for field in _VERSION_FIELDS)
    if major is None or minor is None or patch is None:
        return None
    return f"{major!s}.{minor!s}.{patch!s}{pre_release or ''!s}"


def metadata_version(package: str, path: str) -> str | None:
    """The version in the metadata of the copy at `path`; another copy's metadata is not believed."""
    root = path
    for _ in import_name(package).split("."):
        root = os.path.dirname(root)
    prefix = package.replace("-", "_").lower() + "-"
    try:
        beside = [e for e in os.listdir(root) if e.lower().startswith(prefix) and e.endswith(".dist-info")]
    except OSError:
        beside = []
    if len(beside) == 1:
        return beside[0][len(prefix) : -len(".dist-info")]
    return _editable_version(package, path)


def _editable_version(package: str, path: str) -> str | None:
    import json
    from importlib import metadata
    from urllib.parse import unquote, urlparse

    for distribution in metadata.distributions(name=package):
        try:
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        except ValueError:
            continue
        editable = origin.get("dir_info", {}).get("editable")
        root = unquote(urlparse(origin["url"]).path) if editable else str(distribution.locate_file(""))
        if os.path.realpath(path).startswith(os.path.realpath(root) + os.sep):
            return distribution.version
    return None
