"""Each fault that a cell of the sweep shows: the symptom without its patch, and the oracle's step with it."""

import pytest

import mcompat
from mcompat.patches.manifest import PATCHES
from tests.support import models
from tests.support.processes import fresh, patched
from tests.sweep import oracle, step
from tests.sweep.cells import cell
from tests.sweep.run import sweep

KINDS = {patch.id: patch.kind for patch in PATCHES}
# The patch, the cell, the first and last minor release with the fault, and the outcome without the patch.
FAULTS = [
    ("two-rank-pipeline-order", "vpp", 11, 19, "wrong"),
    ("expert-gradient-groups", "etp-below-tp+clip", 13, 18, "wrong"),
    ("expert-gradient-groups", "etp-below-tp", 11, 12, "fails"),
    ("expert-gradient-groups", "etp-above-tp", 11, 18, "wrong"),
    ("expert-gradient-average", "etp-below-tp+average-in-collective", 11, 11, "fails"),
    ("moe-dispatch-order", "tp+ep", 11, 11, "wrong"),
    ("uninitialized-split-marks", "tp+uninitialized", 11, 17, "wrong"),
    ("empty-microbatch", "three-values+empty-mask", 11, 14, "wrong"),
    ("mtp-empty-mask", "mtp+empty-mask", 12, 16, "wrong"),
    ("local-attention-mtp", "mtp+packed+recompute-uniform", 12, 15, "refused"),
    ("local-attention-mtp", "mtp+packed-with-gaps", 16, 19, "wrong"),
    ("mtp-recompute", "mtp+packed+recompute-uniform", 16, 18, "fails"),
    ("mtp-recompute", "mtp+recompute-uneven", 14, 21, "fails"),
    ("mtp-recompute", "mtp+recompute-block", 14, 15, "fails"),
    ("mtp-recompute", "tp+mtp+distributed-activations", 14, 21, "fails"),
    ("mtp-unused-output-weight", "pp+mtp+tied+overlap", 12, 15, "fails"),
    ("mtp-padding-mask", "sp+mtp+padding-mask+recompute-uniform", 16, 17, "wrong"),
    ("mtp-padding-mask", "sp+mtp+padding-mask+recompute-uniform", 18, 19, "wrong"),
    ("fused-loss-precision", "fused-loss", 11, 19, "wrong"),
    ("recompute-uneven-chunks", "recompute-uneven", 11, 16, "fails"),
    ("recompute-without-te", "recompute-modules", 13, 19, "fails"),
    ("moe-capacity-above-tokens", "roomy-capacity", 11, 15, "fails"),
    ("padding-mask-later-stages", "sp+pp+padding-mask", 16, 21, "fails"),
    ("cp-loss-scale", "cp+per-token", 11, 12, "wrong"),
    ("moe-loss-scale", "cp+aux_loss+z-loss", 11, 15, "wrong"),
    ("moe-loss-scale", "sp+aux_loss+per-token", 11, 18, "wrong"),
    ("moe-loss-scale", "sp+z-loss+per-token", 11, 18, "wrong"),
    ("moe-loss-scale", "seq_aux_loss+per-token", 16, 18, "wrong"),
    ("moe-loss-scale", "cp+padding-mask+per-token", 19, 19, "wrong"),
    ("moe-scores", "expert-bias", 11, 12, "wrong"),
    ("mtp-loss-weights", "cp+mtp+per-token+uneven-mask", 12, 20, "wrong"),
    ("mtp-loss-weights", "mtp+per-token", 12, 16, "wrong"),
    ("mtp-loss-weights", "mtp+learned-positions", 12, 12, "wrong"),
]


def cases():
    """CI takes the last release that has each fault."""
    for patch, name, first, last, symptom in FAULTS:
        in_ci = 16 if "modules" in name else last  # later releases would compile an extension
        marks = [pytest.mark.core(f">=0.{first},<0.{last + 1}"), pytest.mark.ci(f"0.{in_ci}")]
        yield pytest.param(patch, cell(*name.split("+")), symptom, id=f"{patch}:{name}", marks=marks)


@pytest.mark.core("<0.14")
@pytest.mark.ci("0.11")
def test_a_stage_without_experts_joins_their_gradient_norm():
    """Without the patch these hang."""
    cells = [cell("pp", "ep", "dense-first", "clip", *more) for more in ((), ["distributed-optimizer"])]
    assert [verdict[:2] for verdict in sweep(cells).values() if verdict.outcome != "agrees"] == []


@pytest.mark.core(">=0.14,<0.15")
def test_a_balancing_loss_that_the_release_lacks_is_refused_on_every_stage():
    case = cell("pp", "global_aux_loss")
    assert [sweep([case], skip=skip)[case].outcome for skip in ("global-aux-loss-absent", ())] == ["wrong", "refused"]


@pytest.mark.core(">=0.12")
@pytest.mark.ci("0.12", "0.21")
def test_two_copies_of_the_learned_positions_are_refused_on_every_stage():
    case = cell("pp", "mtp", "learned-positions")
    outcomes = [sweep([case], numerics="0.21", skip=skip)[case].outcome for skip in ("mtp-position-copy", ())]
    assert outcomes == ["wrong", "refused"]


def wrap_with_frozen_positions():
    step.initialize(case := cell("pp", "mtp", "learned-positions"))
    [model] = step.build(case)
    model.embedding.position_embeddings.requires_grad_(False)
    return step.trainer(case, [model])[2]()


@pytest.mark.core(">=0.12")
@pytest.mark.ci("0.16")
def test_frozen_positions_may_have_two_copies():
    _, [first, second] = patched(wrap_with_frozen_positions, ranks=2)
    expected = fresh(oracle.step, cell("pp", "mtp", "learned-positions"))["loss"]
    assert first["loss"] + second["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.core("<0.16")
@pytest.mark.ci("0.13")
def test_a_padding_mask_that_the_release_lacks_is_refused_on_every_stage():
    cells = [cell(layout, "padding-mask") for layout in ("pp", "vpp")]
    assert [verdict.outcome for verdict in sweep(cells).values()] == ["refused"] * 2


@pytest.mark.parametrize(("patch", "case", "symptom"), list(cases()))
def test_the_patch_makes_the_difference(patch, case, symptom):
    numerics = "0.21" if KINDS[patch] == "alignment" else "none"
    [without] = sweep([case], numerics=numerics, skip=patch).values()
    [within] = sweep([case], numerics=numerics).values()
    assert (without.outcome, within.outcome) == (symptom, "agrees"), (without, within)
    if KINDS[patch] == "alignment":
        assert any(f"MCOMPAT_ENABLE={patch}" in message for message in without.warnings)
        assert not any("MCOMPAT_NUMERICS" in message for message in within.warnings)
    elif symptom == "wrong":
        assert any(f"{patch!r} corrects this run" in message for message in within.warnings)


def step_after_a_backward_pass_by_hand():
    step.initialize(case := cell("aux_loss"))
    step.build(case)[0](**models.batch()).sum().backward()
    return step.step(case)["norm"], oracle.step(case)["norm"]


@pytest.mark.core(">=0.12")
@pytest.mark.ci("0.12", "0.21")
def test_a_schedule_runs_after_a_backward_pass_outside_one():
    norm, expected = patched(step_after_a_backward_pass_by_hand)
    assert norm == pytest.approx(expected, rel=1e-5)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        patched(without, "moe-loss-scale-shape", step_after_a_backward_pass_by_hand)


def without(patch, function):
    mcompat.apply(skip=[patch])
    return function()
