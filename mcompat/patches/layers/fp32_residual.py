"""To 0.16, `fp32_residual_connection` is accepted, and the first layer rounds the residual stream to half precision.

Each branch is added in fp32, and `pipeline_dtype` becomes fp32, as on 0.17. torch's norms reject the fp32 stream, and
to 0.20 so do TransformerEngine's that are fused into a linear layer; they get it in their weights' type.
"""

from __future__ import annotations

import functools
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches._declare import on

ID = "fp32-residual"
NAME = "fp32_residual_connection"
LAYER = "megatron.core.transformer.transformer_layer:TransformerLayer.__init__"


def _add_in_fp32(choose: Function, *options: Any) -> Function:
    def add(branch: Any, residual: Any, probability: float) -> Any:
        widened = tuple(None if part is None else part.float() for part in branch)
        return choose(*options)(widened, residual.float(), probability)

    return add


def _send_in_fp32(config: Any) -> None:
    if config.fp32_residual_connection and config.pipeline_dtype is not None:
        import torch

        config.pipeline_dtype = torch.float32


def widen_the_stream(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not self.config.fp32_residual_connection:
            return
        if self.config.params_dtype.itemsize < 4:
            corrected(ID, f"{NAME} would be ignored")
        _send_in_fp32(self.config)  # bridges assign the field after the config is built
        for name in ("self_attn_bda", "cross_attn_bda", "mlp_bda"):
            if name in vars(self):  # an absent branch has a module here, and not a function
                setattr(self, name, functools.partial(_add_in_fp32, vars(self)[name]))

    return __init__


def widen_the_sends(original: Function) -> Function:
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        _send_in_fp32(self)
        return original(self, *args, **kwargs)

    return __post_init__


def _to_type(dtype: Any, norm: Any, inputs: tuple[Any, ...]) -> Any:
    import torch

    dtype = norm.weight.dtype if hasattr(norm, "weight") else dtype
    return inputs if torch.is_autocast_enabled() else (inputs[0].to(dtype), *inputs[1:])


def narrow_for_fused_norms(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.config.fp32_residual_connection:
            for norm in (self.input_layernorm, self.pre_mlp_layernorm):
                if type(norm).__name__ == "IdentityOp":  # stands where the next linear layer has the norm inside it
                    norm.register_forward_pre_hook(functools.partial(_to_type, self.config.params_dtype))

    return __init__


def narrow_the_input(original: Function) -> Function:
    def __new__(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        norm = original(cls, config, *args, **kwargs)
        if config.fp32_residual_connection:
            norm.register_forward_pre_hook(functools.partial(_to_type, config.params_dtype))
        return norm

    return __new__


PATCH = Patch(
    id=ID,
    symptom=f"With {NAME}=True, the layers' outputs are bf16",
    when=on(">=0.11"),
    kind="correction",
    actions=[
        wrap(LAYER, narrow_for_fused_norms, needed=mentions("pre_mlp_layernorm"), when=on("<0.21")),
        wrap(LAYER, widen_the_stream, needed=mentions("mlp_bda"), when=on("<0.17")),
        wrap(
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            widen_the_sends,
            needed=not_(mentions(NAME)),
            when=on("<0.17"),
        ),
        *(
            wrap(
                f"megatron.core.{module}:WrappedTorchNorm.__new__",
                narrow_the_input,
                needed=not_(mentions(NAME)),
                when=on(releases),
            )
            for module, releases in (("transformer.torch_norm", "<0.21"), ("ops.norm.torch_norm", ">=0.21"))
        ),
    ],
)
