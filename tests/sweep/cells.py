"""The options of the sweep, and the cells that combine them."""

import dataclasses
import itertools
import random

ROWS, LENGTH, MOST_RANKS = 8, 16, 4


@dataclasses.dataclass(frozen=True)
class Cell:
    tp: int = 1
    sp: bool = False
    cp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 0  # as tp
    replicas: int = 1
    microbatches: int = 0  # one, or as few as the pipeline needs
    size: int = 0  # of a micro-batch
    loss: str = "two-values"
    mask: str = "full"
    packing: str = ""
    recompute: str = ""
    moe: bool = False
    balancing: str = "none"
    z_loss: bool = False
    capacity: float = 0
    mtp: int = 0
    tied: bool = False
    distributed_optimizer: bool = False
    clip: bool = False
    initialized: bool = True
    value_head: bool = False
    depth: int = 0  # as few layers as the options need
    extras: frozenset = frozenset()
    name: str = dataclasses.field(default="plain", compare=False)

    @property
    def ranks(self):
        return self.replicas * self.pp * max(self.tp * self.cp, self.ep * (self.etp or self.tp))

    @property
    def dp(self):
        return self.ranks // (self.tp * self.cp * self.pp)

    @property
    def count(self):
        """Of micro-batches on each data-parallel rank."""
        return ROWS // self.dp // self.size if self.size else self.microbatches or self.pp * self.vpp

    @property
    def layers(self):
        return self.depth or (4 if self.vpp > 1 else 3 * self.pp if self.recompute == "uneven" else 2)

    @property
    def layout(self):
        return self.ranks, self.tp, self.cp, self.pp, self.vpp, self.ep, self.etp or self.tp

    def has(self, extra):
        return extra in self.extras

    def unsplit(self):
        """The same model and batch on one rank, in one micro-batch."""
        layout = {name: getattr(Cell, name) for name in ("tp", "sp", "cp", "pp", "vpp", "ep", "etp", "replicas")}
        return dataclasses.replace(self, **layout, microbatches=0, size=0, depth=self.layers)


def _moe(**settings):
    return {"moe": True, **settings}


LAYOUTS = {
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sp": True},
    "cp": {"cp": 2},
    "pp": {"pp": 2},
    "vpp": {"pp": 2, "vpp": 2},
    "ep": _moe(ep=2),
    "etp-below-tp": _moe(tp=2, etp=1),
    "etp-above-tp": _moe(tp=1, etp=2),
    "dp": {"replicas": 2},
}
OPTIONS = {
    **LAYOUTS,
    "two-microbatches": {"microbatches": 2, "size": 0},
    "microbatch-of-one": {"microbatches": 0, "size": 1},
    "three-values": {"loss": "three-values"},
    "per-token": {"loss": "per-token"},
    "packed": {"packing": "dense"},
    "packed-with-gaps": {"packing": "gaps"},
    **{f"recompute-{kind}": {"recompute": kind} for kind in ("uniform", "uneven", "block", "attention", "modules")},
    **{kind: _moe(balancing=kind) for kind in ("aux_loss", "seq_aux_loss", "global_aux_loss")},
    "z-loss": _moe(z_loss=True),
    "capacity": _moe(capacity=1.0),
    "mtp": {"mtp": 2},
    "tied": {"tied": True},
    "uneven-mask": {"mask": "uneven"},
    "empty-mask": {"mask": "empty", "microbatches": 2, "size": 0},
    "distributed-optimizer": {"distributed_optimizer": True},
    "clip": {"clip": True},
    "uninitialized": {"initialized": False},
    "value-head": {"value_head": True},
}
# These are paired with the layouts only, and drawn into the mixed cells.
EXTRAS = {
    "biases": {},
    "qk-norm": {},
    "learned-positions": {},
    "overlap": {},  # of gradient reduction and of pipeline sends
    "average-in-collective": {},
    "variable-lengths": {},
    "padding-mask": _moe(balancing="aux_loss", z_loss=True),
    "shared-expert": _moe(),
    "allgather": _moe(),
    "dense-first": _moe(),
    "expert-bias": _moe(balancing="seq_aux_loss"),
    "expert-groups": _moe(balancing="aux_loss"),
    "roomy-capacity": _moe(capacity=8.0),
}
_ALL = {**OPTIONS, **EXTRAS, "fused-loss": {}, "distributed-activations": {"recompute": "uniform"}}


def _is_meaningful(cell):
    reads_every_token = cell.balancing != "none" or cell.z_loss or cell.capacity == 1
    return not (
        cell.ranks > MOST_RANKS
        or (cell.packing == "gaps" and reads_every_token)  # what attention gives in a gap is not defined
        or (cell.has("average-in-collective") and cell.loss == "per-token")  # Megatron rejects these three
        or (cell.has("variable-lengths") and cell.has("allgather"))
        or (cell.has("biases") and cell.moe)
    )


def cell(*names):
    """The cell with these options, or None if they contradict each other or need too many ranks."""
    settings = {}
    for name in names:
        for key, value in _ALL[name].items():
            if settings.setdefault(key, value) != value:
                return None
    if settings.get("moe") and settings.get("tp", 1) > 1:
        settings["sp"] = True  # Megatron demands it
    made = Cell(**settings, extras=frozenset(names).difference(OPTIONS), name="+".join(names) or "plain")
    return made if _is_meaningful(made) else None


def _mixed(count, seed=0):
    """Cells of many options, for the faults that take three or more."""
    generator = random.Random(seed)
    for _ in range(count):
        names = []
        for name in generator.sample([*LAYOUTS], 2) + generator.sample([*OPTIONS, *EXTRAS], 9):
            if name not in names and {name, *names} >= {"mtp", "value-head"}:
                continue  # refused, which would hide the rest
            if name not in names and cell(*names, name):
                names.append(name)
        yield names


def every_cell():
    """Each option alone, each pair with nothing else, so that one fault hides no other, and the mixed cells."""
    side_losses = ("aux_loss", "seq_aux_loss", "global_aux_loss", "z-loss", "mtp", "padding-mask")
    combinations = [
        (),
        *((name,) for name in (*OPTIONS, *EXTRAS)),
        *itertools.combinations(OPTIONS, 2),
        *itertools.product(LAYOUTS, EXTRAS),
        *itertools.product(("sp", "cp", "dp"), side_losses, ["per-token"], ["uneven-mask"]),
        *itertools.product(("cp", "pp"), ["mtp"], ("packed", "packed-with-gaps", "tied", "empty-mask")),
        ("empty-mask", "three-values", "cp"),
        ("pp", "mtp", "learned-positions"),
        ("pp", "mtp", "tied", "overlap"),
        ("mtp", "padding-mask"),
        ("sp", "mtp", "padding-mask"),
        ("tp", "fused-loss"),
        ("pp", "ep", "dense-first"),
        ("pp", "ep", "dense-first", "distributed-optimizer"),
        *_mixed(40),
    ]
    return list(dict.fromkeys(filter(None, itertools.starmap(cell, combinations))))
