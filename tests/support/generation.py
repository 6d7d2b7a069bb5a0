"""Greedy generation with Megatron's own engines, written as programs for each range of releases write it."""

import contextlib
import inspect

import torch

from mcompat.versions import matches

PROMPTS = [[5, 9, 3, 2, 21], [7, 1], [11, 4, 4, 30, 8, 6, 13]]  # of different lengths, and more than one batch
NEW_TOKENS = 4
_BATCH, _LENGTH = 2, 32


class Digits:
    """A tokenizer whose words are the tokens' numbers. No token ends a reply."""

    def __init__(self, size):
        self.vocab_size, self.eod, self.bos = size, -1, size - 2

    def tokenize(self, text):
        return [int(word) for word in text.split()]

    def detokenize(self, tokens, **_):
        return " ".join(map(str, tokens))


@contextlib.contextmanager
def clearing_the_mode():
    """For an example, which shares its process: from 0.18 an engine leaves a global flag set."""
    yield
    if matches(">=0.18"):
        from megatron.core.inference.utils import InferenceMode

        InferenceMode.unset_active()


def greedy(logits_of, prompts=PROMPTS):
    """For each prompt, the reply and the log-probabilities of the prompt and the reply. No cache is involved."""
    results = []
    for prompt in prompts:
        tokens = torch.tensor([prompt])
        with torch.no_grad():
            for _ in range(NEW_TOKENS):
                logits = logits_of(tokens).cpu()
                tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        scores = logits[0].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist()
        results.append((tokens[0, len(prompt) :].tolist(), scores[: len(prompt) - 1], scores[len(prompt) - 1 :]))
    return results


def logits_of(model):
    def forward(tokens):
        length = tokens.shape[1]
        inputs = tokens, torch.arange(length)[None], torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        return model(*(tensor.cuda() for tensor in inputs), runtime_gather_output=True)

    return forward


def wrapper_config(model, **fields):
    from megatron.core.inference.model_inference_wrappers.inference_wrapper_config import InferenceWrapperConfig

    defaults = {
        "hidden_size": model.config.hidden_size,
        "params_dtype": torch.float32,
        "inference_batch_times_seqlen_threshold": 1000,
        "padded_vocab_size": model.vocab_size,
        "inference_max_requests": _BATCH,
        "inference_max_seq_length": _LENGTH,
    }
    return InferenceWrapperConfig(**{**defaults, **fields})


def controller(model, *settings):
    from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
    from megatron.core.inference.text_generation_controllers.text_generation_controller import TextGenerationController

    return TextGenerationController(GPTInferenceWrapper(model, *settings), Digits(model.vocab_size))


def static_engine(model, style, **options):
    """The "old" style is that of 0.12 to 0.16, and the "new" one that of 0.17 on."""
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.inference.engines import StaticInferenceEngine

    settings = wrapper_config(model) if style == "old" else StaticInferenceContext(_BATCH, _LENGTH)
    return StaticInferenceEngine(controller(model, settings), **options)


def sampling(**fields):
    from megatron.core.inference.sampling_params import SamplingParams

    return SamplingParams(**{"top_k": 1, "num_tokens_to_generate": NEW_TOKENS, "return_log_probs": True, **fields})


def _numbers(values):
    return torch.as_tensor(values).tolist()


def generate(engine, prompts=PROMPTS, **fields):
    """In the form that `greedy` gives."""
    requests = engine.generate(prompts=[" ".join(map(str, row)) for row in prompts], sampling_params=sampling(**fields))
    requests = [request.merge() if hasattr(request, "merge") else request for request in requests]
    names = ("generated_tokens", "prompt_log_probs", "generated_log_probs")
    values = [[getattr(request, name, None) for name in names] for request in requests]
    return [tuple(value if value is None else _numbers(value) for value in row) for row in values]


def _accepted(function, **keywords):
    return {name: value for name, value in keywords.items() if name in inspect.signature(function).parameters}


def dynamic_engine(model, length=_LENGTH):
    """Its arguments differ in most releases, and mcompat does not translate them."""
    from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
    from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine

    config = model.eval().config
    sizes = {"max_sequence_length": length, "buffer_size_gb": 0.01}
    if matches(">=0.17"):
        from megatron.core.inference.config import InferenceConfig

        settings = InferenceConfig(**sizes, max_requests=8, max_tokens=1024, materialize_only_last_token_logits=False)
        context = DynamicInferenceContext(config, settings)
        return DynamicInferenceEngine(controller(model, context), context)
    context = DynamicInferenceContext(
        **sizes,
        params_dtype=torch.float32,
        num_layers=config.num_layers,
        kv_channels=config.kv_channels,
        num_attention_heads=config.num_query_groups,
        **_accepted(
            DynamicInferenceContext,
            buffer_guaranteed_fraction=0.1,
            max_requests_override=8,
            max_tokens_override=1024,
            max_requests=8,
            max_tokens=1024,
            materialize_only_last_token_logits=False,
        ),
    )
    options = _accepted(DynamicInferenceEngine, termination_id=-1, enable_cuda_graph=False, random_seed=0)
    return DynamicInferenceEngine(controller(model, wrapper_config(model), context), context, **options)


def dynamic_replies(model, prompts=PROMPTS, length=_LENGTH):
    engine = dynamic_engine(model, length)
    engine.controller.inference_wrapped_model.prep_model_for_inference()
    if matches(">=0.13"):
        return generate(engine, prompts)
    replies = [[] for _ in prompts]
    for number, prompt in enumerate(prompts):  # 0.12 has no `generate`, and gives no log-probabilities
        engine.add_request(number, prompt, NEW_TOKENS)
    while engine.has_unfinished_requests():
        (numbers, _, tokens), _ = engine.step(sampling())
        for number, token in zip(numbers.tolist(), tokens.tolist(), strict=True):
            replies[number].append(token)
    return [(reply, None, None) for reply in replies]


def assert_same(results, expected, tolerance=1e-4):
    assert [row[0] for row in results] == [row[0] for row in expected]
    for row, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(row[1:], wanted[1:], rtol=0, atol=tolerance)


def assert_same_as_dynamic(results, expected):
    """The dynamic engine gives log-probabilities from 0.14. Before 0.16 the reply's first is among the prompt's."""
    if matches("<0.14"):
        expected = [(reply, None, None) for reply, *_ in expected]
    elif matches("<0.16"):
        expected = [(reply, prompt + rest[:1], rest[1:]) for reply, prompt, rest in expected]
    assert_same(results, expected)
