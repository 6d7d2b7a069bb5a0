"""Options that older releases are given. The same assertions hold on the releases that have them."""

import functools
from types import SimpleNamespace

import pytest
import torch

from mcompat.errors import UnsupportedError
from tests.core.attention import batches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


def reach(layer):
    """How many tokens the last query attends to."""
    states = torch.randn(8, 1, 16, generator=torch.Generator().manual_seed(0)).cuda().requires_grad_()
    layer.self_attention(states, None)[0][-1].square().sum().backward()
    return int(states.grad.abs().sum((1, 2)).count_nonzero())


@example("window-by-layer")
def reaches(skip=3, **layout):
    models.initialize(**layout)
    config = models.config(num_layers=4, window_size=(2, 0), window_attn_skip_freq=skip)
    return [reach(layer) for layer in models.gpt(config, batches.te_spec()).cuda().decoder.layers]


@pytest.mark.core("<0.16")
def test_some_layers_have_no_window():
    assert patched(reaches, [0, 1, 1, 0]) == [8, 3, 3, 8]
    assert patched(reaches, None) == [3] * 4
    assert patched(reaches, pipeline_model_parallel_size=2, ranks=2) == [[3, 3], [8, 3]]


@example("embedding-init-method")
def spreads():
    from megatron.core.models.gpt import GPTModel

    models.initialize()
    found = []
    for fields in ({}, {"embedding_init_method": functools.partial(torch.nn.init.normal_, std=3.0)}):
        config = models.config(num_layers=1, init_method_std=0.01, embedding_init_method_std=1.0, **fields)
        model = GPTModel(config, models.layer_spec(), 256, 256, position_embedding_type="learned_absolute")
        parts = model.embedding.word_embeddings, model.embedding.position_embeddings, model.output_layer
        found.append([round(part.weight.std().item()) for part in parts])
    return found


@pytest.mark.core("<0.15")
def test_the_embeddings_are_drawn_by_their_own_rule():
    assert patched(spreads) == [[1, 1, 0], [3, 3, 0]]


@example("pipeline-layout-repr")
def printed_layout():
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    return repr(PipelineParallelLayerLayout([["embedding", "decoder"], ["loss"]], 2))


@pytest.mark.core(">=0.13,<0.16")
def test_a_layout_can_be_printed():
    assert patched(printed_layout) == "[['embedding', 'decoder'], ['loss']]"
    with pytest.raises(TypeError, match="non-string"):
        stock(printed_layout)


@example("mtp-loss-tracker")
def recorded_losses():
    from megatron.core import parallel_state
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper as Helper

    models.initialize()
    reports = [{}, {}]
    for report in reports:
        for layer in (0, 1, 1):
            loss = torch.tensor(1.0 + 2 * torch.distributed.get_rank(), device="cuda")
            Helper.save_loss_to_tracker(loss, layer, 2, avg_group=parallel_state.get_data_parallel_group())
        Helper.track_mtp_metrics(0.5, iteration=1, writer=None, total_loss_dict=report)
    Helper.tracker.clear()
    return [{name: loss.item() for name, loss in report.items()} for report in reports]


@pytest.mark.core(">=0.18")
def test_a_framework_records_its_own_prediction_loss():
    assert patched(recorded_losses, ranks=2) == [[{"mtp_1 loss": 1.0, "mtp_2 loss": 2.0}] * 2] * 2


def losses_beside_megatrons():
    """The total and the last value logged when both record, then the framework alone, then Megatron alone."""
    from megatron.core import parallel_state
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper as Helper

    models.initialize()
    loss, place = torch.tensor(1.0 + 2 * torch.distributed.get_rank()), (0, 1)
    group, found = {"avg_group": parallel_state.get_data_parallel_group()}, []
    for megatron, framework in ((True, True), (False, True), (True, False)):
        if megatron:
            Helper.save_metrics_to_tracker(10 * loss, loss, loss, *place, **group)
        if framework:
            Helper.save_loss_to_tracker(loss, *place, **group)
        else:
            Helper.clean_loss_in_tracker()
        total, logged = {}, {}
        Helper.track_mtp_metrics(1.0, 1, None, SimpleNamespace(log=lambda entry, _, to=logged: to.update(entry)), total)
        found.append((total["mtp_1 loss"].item(), logged["mtp_1 loss"].item()))
    return found


@pytest.mark.core(">=0.19")
def test_each_prediction_loss_is_averaged_over_the_ranks_whoever_else_records():
    assert patched(losses_beside_megatrons, ranks=2) == [[(22.0, 2.0), (2.0, 2.0), (20.0, 20.0)]] * 2


@example("dynamic-context-keywords")
def other_keywords():
    from megatron.core.inference.contexts import DynamicInferenceContext

    with pytest.raises(TypeError) as caught:
        DynamicInferenceContext(num_layers=2, inference_config=None)
    return isinstance(caught.value, UnsupportedError), str(caught.value)


@pytest.mark.core(">=0.12,<0.17")
def test_the_dynamic_contexts_keywords_are_refused_by_name():
    is_refusal, message = patched(other_keywords)
    assert is_refusal and "(inference_config)" in message and "buffer_size_gb" in message
    is_refusal, message = stock(other_keywords)
    assert not is_refusal and "unexpected keyword" in message


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        pytest.param(reaches, TypeError, "window_attn_skip_freq", marks=pytest.mark.core("<0.15")),
        pytest.param(spreads, TypeError, "embedding_init_method_std", marks=pytest.mark.core("<0.14")),
        pytest.param(recorded_losses, AttributeError, "save_loss_to_tracker", marks=pytest.mark.core(">=0.19")),
    ],
)
def test_it_fails_as_published(call, error, words):
    with pytest.raises(error, match=words):
        stock(call)
