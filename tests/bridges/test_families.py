"""No family in the bridge's registry is silently wrong, and each has the verdict that the docs give it."""

import json

import pytest

from tests.bridges import families
from tests.bridges.tiers import EACH_BRIDGE, NEWEST

RECORDED = json.loads(families.RECORD.read_text())
# mbridge is recorded on one core. On the others no family may be wrong.
IS_RECORDED_ROW = families.row() in RECORDED
OF_THE_RELEASE = (found for row, found in RECORDED.items() if row.startswith(families.release()))
VERDICTS = RECORDED.get(families.row()) or next(OF_THE_RELEASE, {})
IN_CI = {
    "glm4_moe": EACH_BRIDGE,
    "DeepseekV3ForCausalLM": EACH_BRIDGE,
    "deepseek_v3": NEWEST,
    "MistralForCausalLM": EACH_BRIDGE,
}


@pytest.mark.slow
def test_no_family_that_the_record_lacks_is_wrong():
    found = {family: families.verdicts(family) for family in families.registered() if family not in VERDICTS}
    assert not {name: own for name, own in found.items() if families.WRONG in dict(own.values())}


CASES = [
    pytest.param(family, layout, marks=IN_CI[family] if family in IN_CI and layout == "one rank" else pytest.mark.slow)
    for family, layouts in VERDICTS.items()
    for layout in (families.LAYOUTS if layouts["one rank"][0] == families.EXACT else layouts)
    if layout != "EP" or "EP" in layouts or len(layouts) == 1
]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_family(family, layout):
    # A model without experts has no verdict under expert parallelism.
    for verdict, reason in families.verdicts(family, [layout]).values():
        assert verdict != families.WRONG, reason
        recorded = VERDICTS[family].get(layout, [families.NOT_RUNNABLE])[0]
        if IS_RECORDED_ROW and recorded != families.NOT_RUNNABLE:
            assert verdict == recorded, reason
