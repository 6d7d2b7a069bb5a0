"""pydantic comes with megatron-bridge's newest row, and with no row of the core alone."""

import dataclasses

import pytest

from mcompat import UnsupportedError
from tests.support.processes import patched


def validated_config():
    import pydantic.dataclasses
    from megatron.core.transformer import TransformerConfig

    @pydantic.dataclasses.dataclass(config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    class Mine(TransformerConfig):
        extra: int = 0

    shape = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
    config = Mine(**shape, extra="3", async_tensor_model_parallel_allreduce=True)
    with pytest.raises(UnsupportedError, match="moe_use_legacy_grouped_gemm"):
        Mine(**shape, moe_use_legacy_grouped_gemm=True)
    return config.extra, config.kv_channels, dataclasses.asdict(config)["async_tensor_model_parallel_allreduce"]


@pytest.mark.core(">=0.21")
def test_a_pydantic_dataclass_validates_and_takes_other_releases_fields():
    assert patched(validated_config) == (3, 16, True)
