"""Why a new model's first gradient can be huge: transformers starts the padding token's embedding at zero."""

import pytest
import torch
import transformers

from tests.bridges.drivers import Driver, run, start

PAD = 2
TOKENS = torch.tensor([[7, 30, 9, 41, PAD, 7, 12, 55]])  # a chat template often ends a turn with it


def norms(model, loss):
    loss.backward()
    return torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()


def loss_of(logits):
    return torch.nn.functional.cross_entropy(logits[0, :-1], TOKENS[0, 1:])


def in_megatron(path):
    start()
    [model] = Driver(path).build()
    return norms(model, loss_of(model(TOKENS, torch.arange(TOKENS.shape[1])[None], None)))


def in_transformers(path, pad_token_id):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, pad_token_id=pad_token_id)
    return norms(model, loss_of(model(TOKENS).logits))


@pytest.mark.slow
def test_megatron_trains_the_row_that_transformers_freezes(checkpoint, tmp_path):
    usual = checkpoint("qwen3").path
    model = transformers.AutoModelForCausalLM.from_pretrained(usual)
    model.get_input_embeddings().weight.data[PAD] = 0
    model.save_pretrained(tmp_path)
    norm, frozen, without_zeros = (
        run(in_megatron, str(tmp_path)),
        in_transformers(tmp_path, PAD),
        run(in_megatron, usual),
    )
    print(f"{norm:.0f}; with the row frozen {frozen:.1f}; without a row of zeros {without_zeros:.1f}")
    assert norm == pytest.approx(in_transformers(tmp_path, None), rel=1e-3)
    assert norm > 30 * max(frozen, without_zeros)
