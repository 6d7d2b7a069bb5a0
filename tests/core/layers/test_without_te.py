import pytest
import torch

from tests.support import models, training
from tests.support.processes import patched, stock


def losses(layout=None, distributed_optimizer=False, **fields):
    models.initialize(**layout or {})
    ddp, optimizer = training.wrap(models.gpt(models.config(**fields)), distributed_optimizer)
    return [training.step(ddp, optimizer, seed) for seed in range(3)]


TWO = {"tensor_model_parallel_size": 2}
NARROW_EXPERTS = {"num_moe_experts": 2, "moe_ffn_hidden_size": 8}


@pytest.mark.parametrize(
    ("symptom", "arguments"),
    [
        ("sequence parallel not supported", {"layout": TWO, "sequence_parallel": True, "ranks": 2}),
        pytest.param("Invalid Transformer Engine", {"distributed_optimizer": True}, marks=pytest.mark.core("==0.12.*")),
        pytest.param("te_general_gemm", {"num_moe_experts": 2}, marks=pytest.mark.core(">=0.13,<0.17")),
        pytest.param("GroupedMLP", NARROW_EXPERTS, marks=pytest.mark.core("<0.12")),
    ],
)
def test_stock_fails(symptom, arguments):
    with pytest.raises(Exception, match=symptom):
        stock(losses, **arguments)


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_sequence_parallelism_gives_the_one_rank_losses(normalization):
    two = patched(losses, TWO, ranks=2, sequence_parallel=True, persist_layer_norm=True, normalization=normalization)[0]
    assert two == pytest.approx(stock(losses, normalization=normalization), abs=1e-5)


def test_the_distributed_optimizer_gives_the_plain_ones_losses():
    assert patched(losses, distributed_optimizer=True, ranks=2)[0] == pytest.approx(stock(losses), abs=1e-5)


def moe_and_reference():
    models.initialize()
    layer = models.gpt(models.config(**NARROW_EXPERTS)).decoder.layers[0].mlp
    hidden = torch.randn(models.LENGTH, 2, 16)
    shares = (hidden @ layer.router.weight.T).softmax(-1)
    reference = 0
    for index, expert in enumerate(layer.experts.local_experts):
        assert expert.linear_fc1.weight.shape == (8, 16)
        inner = torch.nn.functional.gelu(hidden @ expert.linear_fc1.weight.T)
        reference += shares[..., index, None] * (inner @ expert.linear_fc2.weight.T)
    return layer(hidden)[0].detach(), reference.detach()


def test_narrow_experts_equal_a_mixture_written_in_torch():
    torch.testing.assert_close(*patched(moe_and_reference))


def norm_classes():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec

    models.initialize()
    config = models.config(normalization="RMSNorm")
    specs = [
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        get_gpt_decoder_block_spec(config, False, normalization="RMSNorm"),
    ]
    return {type(models.gpt(config, spec).decoder.layers[0].input_layernorm) for spec in specs}


def test_the_specs_take_normalization():
    assert patched(norm_classes) == {torch.nn.RMSNorm}


@pytest.mark.core("<0.12")
def test_stock_specs_reject_normalization():
    with pytest.raises(TypeError, match="normalization"):
        stock(norm_classes)
