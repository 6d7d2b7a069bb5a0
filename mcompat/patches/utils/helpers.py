"""Small helpers that frameworks import from later releases."""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, backported_module, on

_FLAG = "set_experimental_flag is_experimental_enabled"

PATCHES = [
    Patch(
        id="unwrap-model",
        symptom="ImportError: cannot import name 'unwrap_model' from 'megatron.core.utils'",
        doc="`utils.unwrap_model` exists from 0.14. It is added in full.",
        when=on(">=0.11,<0.14"),
        actions=backport("utils", "unwrap_model", "utils.helpers"),
    ),
    Patch(
        id="experimental-flag",
        symptom="ImportError: cannot import name 'set_experimental_flag' from 'megatron.core.config'",
        doc="""`config.set_experimental_flag` and `is_experimental_enabled` exist from 0.13. On 0.12 they use the flag
        that Megatron reads; 0.11 gates nothing on it.""",
        when=on(">=0.11,<0.13"),
        actions=[
            backported_module("config", {"utils.helpers": f"{_FLAG} ENABLE_EXPERIMENTAL"}, "<0.12"),
            *backport("config", _FLAG, "utils.helpers", ">=0.12"),
        ],
    ),
    Patch(
        id="nvtx-ranges",
        symptom="ImportError: cannot import name 'nvtx_range_push' from 'megatron.core.utils'",
        doc="""`utils.nvtx_range_push`, `nvtx_range_pop` and `configure_nvtx_profiling` exist from 0.13. They are added
        and, as there, mark ranges only once profiling is turned on.""",
        when=on(">=0.11,<0.13"),
        actions=backport("utils", "nvtx_range_push nvtx_range_pop configure_nvtx_profiling", "utils.nvtx"),
    ),
    Patch(
        id="open-file",
        symptom="ImportError: cannot import name 'open_file' from 'megatron.core.msc_utils'",
        doc="""`msc_utils.open_file` exists from 0.13 to 0.18. It is added to the others, and goes through the
        multi-storage client where that is turned on. It can go when frameworks use `maybe_msc.open`.""",
        when=on(">=0.11"),
        actions=[
            backported_module("msc_utils", {"utils.helpers": "open_file"}, "<0.13"),
            *backport("msc_utils", "open_file", "utils.helpers", ">=0.19"),
        ],
    ),
]
