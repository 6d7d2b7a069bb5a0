"""Compare versions and patch states across a torch.distributed group."""

from __future__ import annotations

import itertools
import socket
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mcompat import __version__, _api
from mcompat.errors import PatchError, UsageError
from mcompat.versions.locate import installed
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE

_PACKAGES = (CORE, MEGATRON_BRIDGE, MBRIDGE, "torch", "transformer-engine", "transformers", "numpy")
_OFF = ("disabled", "skipped")
_SHOWN = 4
_HOW = "Start the job with `mcompat run`, or set MCOMPAT_AUTO=1 in every worker's environment."

# Built-in types only, so that ranks with different mcompat versions can read each other's.
_Report = dict[str, Any]


def check_ranks(group: Any = None) -> None:
    """Raise `PatchError` on every rank of `group` if their versions or patches differ, or if none has mcompat on.

    A collective: every rank of the group must call it. A patch that is still pending on a rank, because that rank
    has not imported its target, is no difference.
    """
    import torch.distributed as distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        raise UsageError("call mcompat.check_ranks() after torch.distributed.init_process_group()")
    if distributed.get_rank(group) < 0:
        raise UsageError(f"rank {distributed.get_rank()} called mcompat.check_ranks() with a group that it is not in")
    reports: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(reports, _report(distributed.get_rank()), group=group)

    if differences := list(_differences(reports)):
        advice = [_HOW] if any(report.get("on") is False for report in reports) else []
        raise PatchError("\n".join(["the ranks do not run the same code:", *(f"  {d}" for d in differences), *advice]))
    if not reports[0]["on"]:
        raise PatchError(f"mcompat is not turned on in any rank; a driver's patches do not reach its workers. {_HOW}")


def _report(rank: int) -> _Report:
    report: _Report = {"rank": rank, "host": socket.gethostname()}
    try:
        states = {status.id: status.state for status in _api.status()}
        versions = {"mcompat": __version__, "Python": "{}.{}".format(*sys.version_info)}
        for package in _PACKAGES:
            found = installed(package)
            versions[package] = (found.version or "an unknown version") if found else "not installed"
    except Exception as error:  # raising here would leave the other ranks waiting
        return {**report, "error": f"{type(error).__name__}: {error}"}
    selection = _api.ENGINE.selection
    return {**report, "on": bool(selection.defaults or selection.named), "versions": versions, "states": states}


def _differences(reports: Sequence[_Report]) -> Iterator[str]:
    hosts = {report["rank"]: report["host"] for report in reports}

    def spread(values: Mapping[int, str]) -> str:
        holders = defaultdict(list)
        for rank, value in values.items():
            holders[value].append(rank)
        return "; ".join(f"{value} on {_name_ranks(ranks, hosts)}" for value, ranks in holders.items())

    if errors := {report["rank"]: report["error"] for report in reports if "error" in report}:
        yield f"cannot read the state: {spread(errors)}"
    reports = [report for report in reports if "error" not in report]
    for package in dict.fromkeys(package for report in reports for package in report["versions"]):
        versions = {report["rank"]: report["versions"].get(package, "not reported") for report in reports}
        if len(set(versions.values())) > 1:
            yield f"{package}: {spread(versions)}"
    if len({report["on"] for report in reports}) > 1:
        yield "mcompat: " + spread({r["rank"]: "active" if r["on"] else "inactive" for r in reports})

    reports = [report for report in reports if report["on"]]
    alike = defaultdict(list)
    for id_ in dict.fromkeys(id_ for report in reports for id_ in report["states"]):
        states = {report["rank"]: report["states"].get(id_, "skipped") for report in reports}
        if _conflict(set(states.values())):
            alike[spread(states)].append(id_)
    for where, ids in alike.items():
        yield f"{'patch' if len(ids) == 1 else 'patches'} {_first_few(ids)}: {where}"


def _conflict(states: set[str]) -> bool:
    """Pipeline stages import different modules, so "pending" agrees with any outcome of a patch that is on."""
    on = states.difference(_OFF)
    return bool(on) and (on != states or len(on - {"pending"}) > 1)


def _name_ranks(ranks: Sequence[int], hosts: Mapping[int, str]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    where = f" ({_first_few(hosts[rank] for rank in ranks)})" if len(set(hosts.values())) > 1 else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {named}{where}"


def _first_few(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_SHOWN]) + (f" and {len(distinct) - _SHOWN} more" if len(distinct) > _SHOWN else "")
