"""Programs for the static engine, in either style, against a forward pass that has no cache."""

import warnings

import pytest
import torch

from mcompat import UnsupportedError
from tests.support import generation, models
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("static-engine-styles", "old")
@example("inference-wrapper-styles", "new")
@example("inference-wrapper-styles", "old")
@generation.clearing_the_mode()
def replies(style, options=None, **layout):
    models.initialize(**layout)
    return generation.generate(generation.static_engine(models.gpt(), style, **(options or {})))


def without_cache():
    models.initialize()
    return generation.greedy(generation.logits_of(models.gpt().eval()))


@pytest.fixture(scope="module")
def expected():
    return stock(without_cache)


@pytest.mark.parametrize(
    "style",
    [pytest.param("old", marks=pytest.mark.core(">=0.17")), pytest.param("new", marks=pytest.mark.core("<0.17"))],
)
def test_the_other_style_fails_as_published(style):
    with pytest.raises((ImportError, AttributeError)):
        stock(replies, style)


@pytest.mark.parametrize(("style", "options"), [("old", {}), ("new", {}), ("new", {"legacy": True})])
def test_both_styles_give_the_tokens_and_log_probabilities(style, options, expected):
    generation.assert_same(patched(replies, style, options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["old", "new"])
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_on_two_ranks(style, split, expected):
    for results in patched(replies, style, ranks=2, **{f"{split}_model_parallel_size": 2}):
        generation.assert_same(results, expected)


def one_step():
    models.initialize()
    model, tokens = models.gpt().eval(), models.batch()["input_ids"]
    wrapper = generation.controller(model, generation.wrapper_config(model)).inference_wrapped_model
    logits = []
    for arguments in ([], [tokens]):
        wrapper.prep_model_for_inference(*arguments)
        window = wrapper.get_batch_for_context_window(wrapper.prep_inference_input(prompts_tokens=tokens), 0, 8)
        with torch.no_grad():
            logits.append(wrapper.run_one_forward_step(window)[:, -1])
    return logits, model(**models.batch())[:, -1].detach()


def test_a_wrapper_runs_without_an_engine():
    logits, expected = patched(one_step)
    torch.testing.assert_close(logits, [expected] * 2)


def narrow_vocabulary(half):
    from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
    from megatron.core.transformer.module import Float16Module

    models.initialize()
    model = models.gpt(models.config(bf16=half))
    settings = generation.wrapper_config(model, padded_vocab_size=16)
    wrapped = Float16Module(model.config, model) if half else model
    GPTInferenceWrapper(wrapped, settings)


@pytest.mark.core(">=0.17")
@pytest.mark.parametrize("half", [False, True])
def test_a_setting_that_the_release_would_ignore_is_refused(half):
    with pytest.raises(UnsupportedError, match="padded_vocab_size=16"):
        patched(narrow_vocabulary, half)


def with_options(**fields):
    models.initialize()
    return generation.generate(generation.static_engine(models.gpt(), "old"), **fields)


def test_an_option_that_the_engine_would_ignore_is_refused():
    with pytest.raises(UnsupportedError, match="stop_words"):
        patched(with_options, stop_words=["3"])


def default_length():
    from megatron.core.inference.engines import StaticInferenceEngine
    from megatron.core.inference.sampling_params import SamplingParams

    models.initialize()
    model = models.gpt()
    controller = generation.controller(model, generation.wrapper_config(model, inference_max_seq_length=40))
    [request] = StaticInferenceEngine(controller).generate(prompts=["1 2"], sampling_params=SamplingParams(top_k=1))
    return len(request.generated_tokens)


@pytest.mark.ci("0.11", "0.21")
def test_the_old_style_keeps_its_default_length():
    assert patched(default_length) == 30


def best_of_the_prompt(**fields):
    models.initialize()
    engine = generation.static_engine(models.gpt(), "new")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        [request] = engine.generate(prompts=["5 9 3"], sampling_params=generation.sampling(top_n_logprobs=2, **fields))
    return len(request.prompt_top_n_logprobs or ()), len(request.generated_top_n_logprobs)


@pytest.mark.core(">=0.13")
@pytest.mark.parametrize(
    ("fields", "positions"),
    [
        ({"skip_prompt_log_probs": True}, 0),
        ({"skip_prompt_log_probs": False}, 2),
        ({"return_prompt_top_n_logprobs": True}, 2),
    ],
)
def test_both_names_choose_the_prompts_best_tokens(fields, positions):
    assert patched(best_of_the_prompt, **fields) == (positions, generation.NEW_TOKENS)


@example("sampling-params")
def later_fields(**fields):
    return generation.sampling(**{"seed": None, "stop_words": None, "skip_prompt_log_probs": True, **fields}).top_k


def test_later_fields_are_accepted_at_their_defaults():
    assert patched(later_fields) == 1


@pytest.mark.core("<0.20")
def test_a_later_field_that_matters_is_refused():
    with pytest.raises(UnsupportedError, match=r"seed=3.*0\.20"):
        patched(later_fields, seed=3)


def serialized():
    params = generation.sampling()
    return params.serialize()["top_k"], params.serializable()["top_k"]


@pytest.mark.core(">=0.15")
def test_both_names_serialize():
    assert patched(serialized) == (1, 1)
