"""How a package got where it is: wheel, editable install, checkout or bare folder."""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mcompat.doctor.records import Package
from mcompat.doctor.redact import redacted
from mcompat.versions.locate import Installed, import_name

_GIT_SECONDS = 5


def import_root(name: str, path: str) -> Path:
    """The folder on sys.path from which the package at `path` is imported."""
    return Path(path).parents[import_name(name).count(".")]


def _direct_url(distribution: metadata.Distribution) -> dict[str, Any]:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    except ValueError:
        return {}
    return origin if isinstance(origin, dict) else {}


def _is_editable(distribution: metadata.Distribution) -> bool:
    return bool(_direct_url(distribution).get("dir_info", {}).get("editable"))


def home(distribution: metadata.Distribution) -> Path:
    """The folder that holds the code which this metadata describes."""
    if _is_editable(distribution):
        return Path(unquote(urlsplit(_direct_url(distribution).get("url", "")).path)).resolve()
    return Path(str(distribution.locate_file(""))).resolve()


def describes(distribution: metadata.Distribution, found: Installed | Package) -> bool:
    if _is_editable(distribution):
        return Path(found.path).resolve().is_relative_to(home(distribution))
    return import_root(found.name, found.path).resolve() == home(distribution)


def _git(folder: str, *args: str) -> str | None:
    # A hook or a CI job may have set GIT_DIR, which would name another repository.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        command = ["git", "--no-optional-locks", "-C", folder, *args]
        return subprocess.check_output(
            command, env=env, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return None


def _checkout(path: str) -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it. A repository that merely surrounds `path` is ignored."""
    if _git(path, "ls-files", "--error-unmatch", "__init__.py") is None:
        return None, None
    lines = (_git(path, "status", "--porcelain=v2", "--branch", "--untracked-files=no", ".") or "").splitlines()
    if not lines or lines[0].endswith("(initial)"):
        return None, None
    return lines[0].split()[-1], any(not line.startswith("#") for line in lines)


def _public_url(origin: dict[str, Any]) -> str | None:
    if "url" not in origin:
        return None
    url = urlsplit(redacted(origin["url"]))
    # Private indexes put tokens in the path of a download, too.
    path = url.path if "vcs_info" in origin or url.scheme == "file" else "/.../" + url.path.rpartition("/")[2]
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"


def describe(found: Installed, own: metadata.Distribution | None) -> Package:
    """`own` is the metadata of this very copy, if it has any."""
    editable = own is not None and _is_editable(own)
    if own is not None and not editable and _was_installed(own, found):
        origin = _direct_url(own)
        commit = origin.get("vcs_info", {}).get("commit_id")
        return Package(*found, "wheel", commit, url=_public_url(origin))
    commit, modified = _checkout(found.path)
    is_checkout = commit is not None or (import_root(found.name, found.path) / ".git").exists()
    return Package(*found, "editable" if editable else "checkout" if is_checkout else "folder", commit, modified)


def _was_installed(own: metadata.Distribution, found: Installed) -> bool:
    """A build leaves an .egg-info folder in a source tree; a wheel's metadata is a .dist-info folder."""
    in_site = import_root(found.name, found.path).name in ("site-packages", "dist-packages")
    return in_site or own.read_text("METADATA") is not None


def changed_files(package: Package, own: metadata.Distribution, by_content: bool) -> list[str]:
    """The package's source files that are not as its wheel installed them: by size, or more slowly by hash."""
    root, prefix = home(own), import_name(package.name).replace(".", "/") + "/"
    changed = []
    for row in csv.reader((own.read_text("RECORD") or "").splitlines()):
        if len(row) != 3 or not (row[0].startswith(prefix) and row[0].endswith(".py") and row[2]):
            continue
        name, recorded, size = row
        file = f"{root}/{name}"
        if not os.path.isfile(file):
            changed.append(f"{name} is missing")
        elif os.path.getsize(file) != int(size) or (by_content and not _has_hash(file, recorded)):
            changed.append(f"{name} was edited")
    return changed


def _has_hash(file: str, recorded: str) -> bool:
    algorithm, _, expected = recorded.partition("=")
    digest = hashlib.new(algorithm, Path(file).read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == expected
