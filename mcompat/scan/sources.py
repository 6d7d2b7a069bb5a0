"""Find the files to scan, name their modules, and read each of them once."""

from __future__ import annotations

import ast
import dataclasses
import fnmatch
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mcompat.errors import UsageError
from mcompat.scan import notebooks
from mcompat.scan.reader import read_module
from mcompat.scan.terms import Module
from mcompat.scan.values import PACKAGES, in_core, package_of
from mcompat.versions.locate import find_spec, import_name

MAX_BYTES = 2_000_000
MAX_NOTEBOOK_BYTES = 100_000_000  # with its outputs; its code counts against MAX_BYTES

_NOT_SOURCE = ("__pycache__", "site-packages", "node_modules")


@dataclass(frozen=True)
class Unread:
    path: str
    reason: str
    mentions_megatron: bool  # also true if that could not be learnt


_Reading = tuple[Module | None, list[Unread]]


def parse(source: bytes | str, name: str) -> ast.Module:
    """Given bytes, Python's parser applies the BOM, the declared encoding and any kind of line ending."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source, name)


class Sources:
    """The files under the targets. Other modules of their packages are read on demand, for their definitions."""

    def __init__(self, targets: Sequence[str], exclude: Sequence[str] = ()) -> None:
        self.unread: list[Unread] = []
        self.own_packages: set[str] = set()
        self._exclude = [pattern.rstrip("/") for pattern in exclude]
        self._files: dict[Path, tuple[str, Path]] = {}  # each file's path as shown, and its import root
        self._read: dict[Path, _Reading] = {}
        self._by_name: dict[str, Module | None] = {}
        self._tops: dict[str, Path] = {}
        self._roots: set[Path] = set()
        for target in targets:
            count = len(self._files) + len(self.unread)
            found = [file for place, root in _locate(target) for file in self._add(place, root)]
            if not found and count == len(self._files) + len(self.unread):
                raise UsageError(f"{target} holds no Python file or notebook to scan")

    def modules(self) -> Iterator[tuple[str, Module]]:
        for file, (shown, root) in self._files.items():
            module, unread = self._load(file, root)
            self.unread += [dataclasses.replace(part, path=shown) for part in unread]
            if module:
                yield shown, module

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
                return self._load(file, root)[0]
        return Module(name) if os.path.isdir(folder) else None

    def _add(self, place: Path, root: Path) -> Iterator[Path]:
        for shown, file_root in self._walk(place, root) if place.is_dir() else [(place, root)]:
            file = Path(os.path.abspath(shown))
            name = _module_name(file, file_root)
            if not in_core(name):  # a vendored Megatron is not the program
                self.own_packages |= {package_of(name)} & set(PACKAGES)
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
            yield from ((path, root) for path in paths if path.suffix in (".py", ".ipynb") and not os.path.isdir(path))
            folders += [(path, root, in_package) for path in reversed(paths) if os.path.isdir(path)]

    def _is_left_out(self, path: Path, top: Path) -> bool:
        if path.name.startswith(".") or path.name in _NOT_SOURCE:
            return True
        spellings = (path.name, path.as_posix(), path.relative_to(top).as_posix()) if self._exclude else ()
        return any(fnmatch.fnmatch(spelling, pattern) for pattern in self._exclude for spelling in spellings)

    def _load(self, file: Path, root: Path) -> _Reading:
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
    return folder.name == "megatron" and any(os.path.isdir(folder / part) for part in ("core", "training", "bridge"))


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _read(file: Path, name: str) -> _Reading:
    is_notebook = file.suffix.lower() == ".ipynb"
    limit = MAX_NOTEBOOK_BYTES if is_notebook else MAX_BYTES
    try:
        if not file.is_file():
            return None, [Unread(str(file), "not a regular file, or a link to nothing", mentions_megatron=False)]
        try:
            _hold_to(limit, file.stat().st_size)
            return _read_notebook(file, name) if is_notebook else (_read_python(file, name), [])
        except ValueError as error:
            reason = str(error)
        except (RecursionError, MemoryError):
            reason = "nested too deeply"
        return None, [Unread(str(file), reason, _mentions_megatron(file))]
    except OSError as error:
        return None, [Unread(str(file), error.strerror or str(error), mentions_megatron=True)]


def _hold_to(limit: int, size: int, of: str = "") -> None:
    if size > limit:
        raise ValueError(f"{size:,} bytes{of} is over the limit of {limit:,}")


def _read_python(file: Path, name: str) -> Module:
    content = file.read_bytes()
    if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise ValueError("saved as UTF-16, which Python cannot run; save it as UTF-8")
    tree = _parse_or_say_why(content, str(file))
    if file.suffix != ".py" and not any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.walk(tree)):
        raise ValueError("neither a Python program nor a notebook")  # JSON and some YAML parse as Python
    return read_module([tree], name, file.name == "__init__.py")


def _read_notebook(file: Path, name: str) -> _Reading:
    """A cell that cannot be parsed is reported, and the others are read."""
    cells = list(notebooks.cells(file.read_bytes()))
    _hold_to(MAX_BYTES, sum(len(source) for _, source in cells), " of code")
    trees, starts, unread, lines = [], [], [], 0
    for number, source in cells:
        try:
            try:
                tree = parse(source, str(file))
            except (SyntaxError, ValueError):
                tree = _parse_or_say_why(notebooks.without_magics(source), str(file))
        except ValueError as error:
            # An earlier cell may have imported what this one uses.
            unread.append(Unread(str(file), f"cell {number}: {error}", any("megatron" in code for _, code in cells)))
            continue
        trees.append(ast.increment_lineno(tree, lines))
        starts.append((lines, number))
        lines += len(source.splitlines())
    module = read_module(trees, name, is_package=False)
    module.cells = starts
    return module, unread


def _parse_or_say_why(source: bytes | str, name: str) -> ast.Module:
    try:
        return parse(source, name)
    except (SyntaxError, ValueError) as error:
        line = f"line {error.lineno}: " if isinstance(error, SyntaxError) and error.lineno else ""
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"Python {sys.version_info[0]}.{sys.version_info[1]} cannot parse it: {line}{cause}") from None


def _mentions_megatron(file: Path) -> bool:
    with file.open("rb") as stream:
        tail = b""
        while chunk := stream.read(MAX_BYTES):
            text = tail + chunk.replace(b"\0", b"")
            if b"megatron" in text:
                return True
            tail = text[-8:]
    return False
