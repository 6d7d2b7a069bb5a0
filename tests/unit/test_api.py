"""The public entry points, each in a new interpreter that has no Megatron."""

import json
import os
import re
import subprocess
import sys

import pytest

import mcompat
from mcompat.patches.manifest import PATCHES

STATES = "import json; print(json.dumps({s.id: s.state for s in mcompat.status()}))"


def python(code, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MCOMPAT_")}
    return subprocess.run([sys.executable, "-c", code], env={**clean, **env}, capture_output=True, text=True)


def states(code, **env):
    result = python(f"{code}; {STATES}", **env)
    assert result.stderr == ""
    return json.loads(result.stdout)


def test_auto_is_silent_and_imports_nothing_else():
    result = python(
        "import sys; before = set(sys.modules); import mcompat.auto; print(*sorted({*sys.modules} - before))"
    )
    assert (result.stdout.split(), result.stderr) == (["mcompat", "mcompat._trigger", "mcompat.auto"], "")


def test_without_megatron_nothing_applies():
    assert set(states("import mcompat.auto", MCOMPAT_STRICT="1").values()) == {"skipped", "disabled"}


def test_ids_forgive_spaces_case_and_a_trailing_comma():
    env = {"MCOMPAT_DISABLE": " Forward-Loss-Mask , spec-normalization,", "MCOMPAT_ENABLE": "TIMERS-NO-SYNC,"}
    found = states("import mcompat.auto", **env)
    assert (found["forward-loss-mask"], found["spec-normalization"]) == ("disabled", "disabled")
    assert (found["forward-padding-mask"], found["timers-no-sync"]) == ("skipped", "skipped")


def test_all_disables_even_what_was_named():
    found = states("import mcompat; mcompat.apply(only='forward-loss-mask')", MCOMPAT_DISABLE="ALL")
    assert set(found.values()) == {"disabled"}


def on(code):
    return {id_ for id_, state in states(code).items() if state != "disabled"}


def test_only_adds_skip_removes_and_revert_clears():
    defaults = {patch.id for patch in PATCHES if not patch.opt_in}
    assert on("import mcompat; mcompat.apply(only=['timers-no-sync'])") == {"timers-no-sync"}
    assert on("import mcompat.auto; mcompat.apply(only=['timers-no-sync'])") == defaults | {"timers-no-sync"}
    assert on("import mcompat; mcompat.apply(skip=['inference-context']); import mcompat.auto") == defaults - {
        "inference-context"
    }
    assert on("import mcompat.auto; mcompat.revert()") == set()


def test_numerics_turns_on_every_alignment_and_no_other_opt_in_patch():
    defaults = {patch.id for patch in PATCHES if not patch.opt_in}
    aligned = defaults | {patch.id for patch in PATCHES if patch.kind == "alignment"}
    aligned -= {"apply-rotary-mla-default"}  # it leads away from 0.21
    assert {"cp-loss-scale", "mla-softmax-scale"} <= aligned - defaults
    assert on("import os; os.environ['MCOMPAT_NUMERICS'] = ' 0.21.0'; import mcompat.auto") == aligned
    assert on("import mcompat; mcompat.apply(numerics='0.21'); mcompat.apply()") == aligned
    assert on("import mcompat; mcompat.apply(numerics=0.21, skip='cp-loss-scale')") == aligned - {"cp-loss-scale"}
    assert on("import mcompat; mcompat.apply(numerics='0.21'); mcompat.apply(numerics='none')") == defaults
    with pytest.raises(mcompat.UsageError, match=r"numerics='0.16' is not understood; use 0.21"):
        mcompat.apply(numerics="0.16")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"MCOMPAT_NUMERICS": "0.20"}, "MCOMPAT_NUMERICS='0.20' is not understood; use 0.21"),
        (
            {"MCOMPAT_DISABLE": "forward-los-mask"},
            "MCOMPAT_DISABLE: 'forward-los-mask' (did you mean 'forward-loss-mask'",
        ),
        ({"MCOMPAT_ENABLE": "timers-nosync"}, "MCOMPAT_ENABLE: 'timers-nosync' (did you mean 'timers-no-sync'"),
        ({"MCOMPAT_DEVICE": "tpu"}, "MCOMPAT_DEVICE='tpu' is not understood"),
        ({"MCOMPAT_STRICT": "maybe"}, "MCOMPAT_STRICT='maybe' is not understood"),
    ],
)
def test_a_bad_setting_is_named(env, message):
    result = python("import mcompat.auto; mcompat.status()", **env)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize("bad", [["no-such-patch"], [1], 1])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(mcompat.MCompatError, match="only="):
        mcompat.apply(only=bad)


def test_the_manifest_is_well_formed_and_imports_nothing_heavy():
    ids = [patch.id for patch in PATCHES]
    assert len(ids) == len(set(ids))
    for patch in PATCHES:
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", patch.id)
        assert patch.symptom and patch.doc and patch.when and patch.actions, patch.id
    assert not {"torch", "megatron", "numpy"} & set(sys.modules)
