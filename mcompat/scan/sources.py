"""Find the files to scan, name their modules, and read each of them once."""

from __future__ import annotations

import ast
import fnmatch
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mcompat.errors import UsageError
from mcompat.scan.reader import read_module
from mcompat.scan.terms import Module
from mcompat.scan.values import in_core
from mcompat.versions.locate import find_spec, import_name

MAX_BYTES = 2_000_000

_NOT_SOURCE = ("__pycache__", "site-packages", "node_modules")


@dataclass(frozen=True)
class Unread:
    path: str
    reason: str
    mentions_megatron: bool  # also true if that could not be learnt


def parse(source: bytes, name: str) -> ast.Module:
    """Given bytes, Python's parser applies the BOM, the declared encoding and any kind of line ending."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source, name)


class Sources:
    """The files under the targets. Other modules of their packages are read on demand, for their definitions."""

    def __init__(self, targets: Sequence[str], exclude: Sequence[str] = ()) -> None:
        self.unread: list[Unread] = []
        self._exclude = [pattern.rstrip("/") for pattern in exclude]
        self._files: dict[Path, tuple[str, Path]] = {}  # each file's path as shown, and its import root
        self._read: dict[Path, Module | Unread] = {}
        self._by_name: dict[str, Module | None] = {}
        self._tops: dict[str, Path] = {}
        self._roots: set[Path] = set()
        for target in targets:
            count = len(self._files) + len(self.unread)
            found = [file for place, root in _locate(target) for file in self._add(place, root)]
            if not found and count == len(self._files) + len(self.unread):
                raise UsageError(f"{target} holds no Python file to scan")

    def modules(self) -> Iterator[tuple[str, Module]]:
        for file, (shown, root) in self._files.items():
            module = self._load(file, root)
            if isinstance(module, Module):
                yield shown, module
            else:
                self.unread.append(Unread(shown, module.reason, module.mentions_megatron))

    def module(self, name: str) -> Module | None:
        if name not in self._by_name:
            self._by_name[name] = self._find(name)
        return self._by_name[name]

    def _find(self, name: str) -> Module | None:
        parts = name.split(".")
        root = self._tops.get(parts[0])
        if root is None or parts[0] in ("mcompat", "packaging", *sys.stdlib_module_names) or not all(parts):
            return None
        folder = root.joinpath(*parts)
        for file in (folder / "__init__.py", folder.with_name(f"{parts[-1]}.py")):
            if os.path.isfile(file):
                return module if isinstance(module := self._load(file, root), Module) else None
        return Module(name) if os.path.isdir(folder) else None

    def _add(self, place: Path, root: Path) -> Iterator[Path]:
        for shown, file_root in self._walk(place, root) if place.is_dir() else [(place, root)]:
            file = Path(os.path.abspath(shown))
            if not in_core(_module_name(file, file_root)):  # a vendored Megatron is not the program
                self._files.setdefault(file, (str(shown), file_root))
                self._add_root(file_root)
                yield file

    def _add_root(self, root: Path) -> None:
        if root not in self._roots:
            self._roots.add(root)
            for entry in os.listdir(root) if os.access(root, os.R_OK) else ():
                self._tops.setdefault(entry.removesuffix(".py"), root)

    def _walk(self, top: Path, root: Path) -> Iterator[tuple[Path, Path]]:
        """Each file with its import root: the parent of the outermost package on its path."""
        seen = set()
        folders = [(top, root, root != Path(os.path.abspath(top)))]
        while folders:
            folder, root, in_package = folders.pop()
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            try:
                names = sorted(os.listdir(folder))
            except OSError as error:
                self.unread.append(Unread(str(folder), error.strerror or str(error), mentions_megatron=True))
                continue
            if folder != top and ("pyvenv.cfg" in names or "conda-meta" in names):
                continue
            if not in_package and "__init__.py" in names:
                root, in_package = _import_root(Path(os.path.abspath(folder))), True
            paths = [folder / name for name in names if not self._is_left_out(folder / name, top)]
            yield from ((path, root) for path in paths if path.suffix == ".py" and not os.path.isdir(path))
            folders += [(path, root, in_package) for path in reversed(paths) if os.path.isdir(path)]

    def _is_left_out(self, path: Path, top: Path) -> bool:
        if path.name.startswith(".") or path.name in _NOT_SOURCE:
            return True
        spellings = (path.name, path.as_posix(), path.relative_to(top).as_posix()) if self._exclude else ()
        return any(fnmatch.fnmatch(spelling, pattern) for pattern in self._exclude for spelling in spellings)

    def _load(self, file: Path, root: Path) -> Module | Unread:
        if file not in self._read:
            self._read[file] = _read(file, _module_name(file, root))
        return self._read[file]


def _locate(target: str) -> list[tuple[Path, Path]]:
    """Each file or folder that `target` names, with the folder that its imports start from."""
    if target and os.path.exists(target):
        path = Path(os.path.abspath(target))
        return [(Path(target), _import_root(path if path.is_dir() else path.parent))]
    name = import_name(target)
    spec = find_spec(name) if all(part.isidentifier() for part in name.split(".")) else None
    places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    paths = [Path(place) for place in places if place and os.path.exists(place)]
    if not paths:
        raise UsageError(f"{target!r} is neither a path nor a package that {sys.executable} can import")
    return [(path, path.parents[name.count(".")]) for path in paths]


def _import_root(folder: Path) -> Path:
    while folder != folder.parent and (os.path.isfile(folder / "__init__.py") or _is_megatron_namespace(folder)):
        folder = folder.parent
    return folder


def _is_megatron_namespace(folder: Path) -> bool:
    return folder.name == "megatron" and any(os.path.isdir(folder / part) for part in ("core", "bridge"))


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _read(file: Path, name: str) -> Module | Unread:
    try:
        if not file.is_file():
            return Unread(str(file), "not a regular file, or a link to nothing", mentions_megatron=False)
        if (size := file.stat().st_size) > MAX_BYTES:
            reason = f"{size:,} bytes is over the limit of {MAX_BYTES:,}"
        else:
            try:
                return read_module(parse(file.read_bytes(), str(file)), name, file.name == "__init__.py")
            except (SyntaxError, ValueError) as error:
                reason = _why_unparsed(file, error)
            except (RecursionError, MemoryError):
                reason = "nested too deeply"
        return Unread(str(file), reason, _mentions_megatron(file))
    except OSError as error:
        return Unread(str(file), error.strerror or str(error), mentions_megatron=True)


def _why_unparsed(file: Path, error: Exception) -> str:
    if file.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return "saved as UTF-16, which Python cannot run; save it as UTF-8"
    line = f"line {error.lineno}: " if isinstance(error, SyntaxError) and error.lineno else ""
    cause = error.msg if isinstance(error, SyntaxError) else error
    return f"Python {sys.version_info[0]}.{sys.version_info[1]} cannot parse it: {line}{cause}"


def _mentions_megatron(file: Path) -> bool:
    with file.open("rb") as stream:
        tail = b""
        while chunk := stream.read(MAX_BYTES):
            text = tail + chunk.replace(b"\0", b"")
            if b"megatron" in text:
                return True
            tail = text[-8:]
    return False
