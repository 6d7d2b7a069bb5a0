"""The frameworks' own commands: which job trains on which installation, and which one resumes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mcompat.versions.table import BRIDGE_ROWS, CORE_RELEASES, MEGATRON_BRIDGE

SLIMES_COMMIT = "1dcf0dafa884ad52ffb243625717a3471643e087"  # of Megatron-LM; it calls itself 0.16.0rc0
TAGS = (*CORE_RELEASES[:8], "0.19.0")  # the `core_v` tags of Megatron-LM that were run


class Site(NamedTuple):
    core: str
    transformers: str
    wheels: tuple[str, ...] = ()
    checkouts: tuple[str, ...] = ()
    megatron_lm: str = ""  # a revision, whose `megatron` folder is used in the place of the wheel's
    scripts: str = ""  # the revision that `pretrain_gpt.py` comes from, if it runs on the wheel

    def __str__(self) -> str:
        bridges = [wheel.replace("==", " ") for wheel in self.wheels if wheel.startswith(MEGATRON_BRIDGE)]
        core = self.megatron_lm[:7] if self.megatron_lm == SLIMES_COMMIT else self.megatron_lm or self.core
        return " with ".join([core, *bridges])


class Pair(NamedTuple):
    session: str
    framework: str
    job: str
    first: Site
    second: Site

    @property
    def id(self) -> str:
        words = f"{self.framework.partition(' ')[2]} {self.job} {self.first} to {self.second}".replace(",", "").split()
        return "-".join(word for word in words if word not in ("with", MEGATRON_BRIDGE))


def _ring(session: str, framework: str, job: str, sites: Sequence[Site]) -> Iterator[Pair]:
    """Each site resumes the run of the one before, and the oldest that of the newest."""
    for first, second in itertools.pairwise([*sites, sites[0]]):
        yield Pair(session, framework, job, first, second)


def _transformers(core: str, newer: str = "5.8.1") -> str:
    return "4.57.6" if core < "0.17" else newer


def _verl() -> Iterator[Pair]:
    for version in ("0.7.1", "0.9.1"):
        name, wheel = f"verl {version}", f"verl=={version}"
        sites = [
            Site(core, _transformers(core) if version < "0.9" else "5.8.1", (wheel, "mbridge==0.15.1"))
            for core in CORE_RELEASES
        ]
        yield from _ring("verl_sft", name, "mbridge", sites)
        sites = [
            Site(row.core, row.transformers, (wheel, f"{row.bridge}=={row.version}"))
            for row in BRIDGE_ROWS
            if row.bridge == MEGATRON_BRIDGE and (version < "0.9" or row.transformers >= "5")
        ]
        sites[-1] = sites[-2]._replace(core="0.20.1")  # verl does not import on the transformers that 0.8 needs
        for job in ("full", "LoRA")[: 1 + (version >= "0.9")]:
            yield from _ring("verl_sft", name, job, sites)


def _swift() -> Iterator[Pair]:
    sites = [Site(core, "5.8.1", ("ms-swift==4.6.0", "mcore-bridge==1.6.5")) for core in CORE_RELEASES[5:]]
    for job in ("full, packed", "full, padded", "LoRA, packed", "LoRA, padded"):
        yield from _ring("swift_sft", "ms-swift 4.6.0", job, sites)


def _llamafactory() -> Iterator[Pair]:
    sites = [Site(core, "4.57.6", ("llamafactory==0.9.5",), ("ROLL",)) for core in CORE_RELEASES]
    return _ring("llamafactory", "LLaMA-Factory 0.9.5", "full", sites)


def _megatron_bridge() -> Iterator[Pair]:
    """0.8.0 has no next core, and resumes on its own."""
    for row in (row for row in BRIDGE_ROWS if row.bridge == MEGATRON_BRIDGE):
        own = Site(row.core, row.transformers, (f"{row.bridge}=={row.version}",))
        following = own._replace(core=next((core for core in CORE_RELEASES if core > row.core), row.core))
        for job in ("pretrain", "finetune, LoRA"):
            yield Pair("bridge_loop", MEGATRON_BRIDGE, job, own, following)


def _megatron_lm() -> Iterator[Pair]:
    wheel_of = {tag: next(core for core in CORE_RELEASES if core[:4] == tag[:4]) for tag in TAGS}
    sites = [Site(wheel_of[tag], _transformers(tag), megatron_lm=f"core_v{tag}") for tag in TAGS]
    sites += [Site(core, "5.8.1", scripts=f"core_v{TAGS[-1]}") for core in CORE_RELEASES[-2:]]
    return _ring("megatron_lm", "Megatron-LM", "pretrain_gpt.py", sites)


def _slime() -> Iterator[Pair]:
    sites = [Site("0.16.1", "4.57.6", checkouts=("slime",), megatron_lm=SLIMES_COMMIT)]
    sites += [Site(core, "5.8.1", checkouts=("slime",)) for core in CORE_RELEASES[6:]]
    return _ring("slime", "slime", "PPO", sites)


PAIRS = (*_verl(), *_swift(), *_llamafactory(), *_megatron_bridge(), *_megatron_lm(), *_slime())
