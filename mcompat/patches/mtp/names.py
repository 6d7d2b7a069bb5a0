"""0.11 has no multi-token prediction, and frameworks import its names whether or not they use it.

The imports succeed, and a model without such layers behaves as on 0.12: `get_gpt_mtp_block_spec` returns None,
`GPTModel` accepts `mtp_block_spec=None` and has `mtp_process` False, and there is no loss to log. `roll_tensor` works
as under `roll-tensor`. Asking for the layers themselves is refused.
"""

from mcompat.engine import Patch, add
from mcompat.patches._declare import Neutral, backport, backported_module, drop_neutral, names_in, on

_MODULE = "transformer.multi_token_prediction"
_MODEL = "megatron.core.models.gpt.gpt_model:GPTModel"
_NAMES = {
    "mtp.absent": "MTPLossLoggingHelper get_mtp_layer_offset get_mtp_num_layers_to_build",
    "utils.stand_ins": "MTPLossAutoScaler MultiTokenPredictionBlock MultiTokenPredictionLayer",
    "mtp.rolling": "roll_tensor",
}

PATCH = Patch(
    id="mtp-names",
    symptom="ImportError: cannot import name 'get_gpt_mtp_block_spec' from 'megatron.core.models.gpt.gpt_layer_specs'",
    when=on(">=0.11,<0.12"),
    actions=[
        backported_module(_MODULE, _NAMES),
        *backport("models.gpt.gpt_layer_specs", "get_gpt_mtp_block_spec", "mtp.absent"),
        drop_neutral(f"{_MODEL}.__init__", {"mtp_block_spec": Neutral((None,), since="0.12")}),
        add(f"{_MODEL}.mtp_process", lambda: False),
    ],
    refuses=[*names_in(_MODULE, _NAMES["utils.stand_ins"]), f"{_MODEL}(mtp_block_spec)"],
)
