"""Faults of single families that the round trip of docs/families.md does not reach. transformers gives the values."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from mcompat.versions import matches
from tests.bridges import families
from tests.bridges.drivers import Driver, error_of, forward, run, run_without, start
from tests.support.examples import example

pytestmark = pytest.mark.slow

GEMMA, GPT_OSS, OLMOE = "Gemma3ForConditionalGeneration", "GptOssForCausalLM", "OlmoeForCausalLM"
MINISTRAL, QWEN2_5, QWEN3 = (f"{name}ForConditionalGeneration" for name in ("Mistral3", "Qwen2_5_VL", "Qwen3VL"))
TWO_CONTEXT_RANKS = {"context_parallel_size": 2, "calculate_per_token_loss": True}  # 0.4 insists on the second
TOKENS = torch.randint(100, (2, 16), generator=torch.Generator().manual_seed(0))


def reference(path, family):
    return families.model_class(family).from_pretrained(path, attn_implementation="eager").eval()


def assert_logits(got, model, **inputs):
    torch.testing.assert_close(got, model(**{"input_ids": TOKENS, **inputs}).logits, rtol=0, atol=1e-4)


def logits(path, inputs, layout=None, **fields):
    start(**layout or {})
    return forward(Driver(path, **fields).build(), inputs)


def packed():
    from megatron.core.packed_seq_params import PackedSeqParams

    bounds = torch.tensor([0, 16, 32], dtype=torch.int32)
    packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=16, max_seqlen_kv=16)
    return {"input_ids": TOKENS.view(1, -1), "packed_seq_params": packing}


def packed_logits(path):
    start()
    return forward(Driver(path).build(), packed()).view(2, 16, -1)


@functools.cache
def _saved(family):
    folder = tempfile.TemporaryDirectory()
    with torch.random.fork_rng(devices=[]):
        return folder, families.save(folder.name, family)


@example("megatron-bridge-gemma3-images megatron-bridge-gemma3-projector", GEMMA, core=">=0.16")
@example("megatron-bridge-family-weights", GPT_OSS, core=">=0.17,<0.20")
@example("megatron-bridge-olmoe-norms", OLMOE, core=">=0.16")
@example("megatron-bridge-ministral", MINISTRAL)
@example("megatron-bridge-qwen-vl-arguments", QWEN2_5, core="<0.16")
@example("megatron-bridge-qwen-vl-arguments", QWEN3, core=">=0.16,<0.19")
@example("megatron-bridge-qwen3-vl-local-attention", QWEN3, core=">=0.19")
def logits_of(family):
    from megatron.core.transformer.enums import AttnBackend

    # Megatron allows one attention backend in a process.
    return forward(Driver(_saved(family)[1], attention_backend=AttnBackend.auto).build(), {"input_ids": TOKENS})


@pytest.mark.core(">=0.16")
def test_gpt_oss_with_square_experts(tmp_path):
    assert families.verdict(families.save(tmp_path, GPT_OSS, intermediate_size=16)) == (families.EXACT, "")


def gradient_of_the_query_norm(path):
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    start(tp=2)
    (model,) = Driver(path).build()
    output = gather_from_tensor_model_parallel_region(model.eval()(TOKENS, torch.arange(16).expand(2, 16), None))
    output.square().mean().backward()
    assert model.config.qk_layernorm  # with which Megatron sums these over the ranks
    return model.decoder.layers[0].self_attention.q_layernorm.weight.grad


@pytest.mark.core(">=0.16")
def test_olmoes_norm_learns_under_tensor_parallelism(tmp_path):
    model = reference(path := families.save(tmp_path, OLMOE), OLMOE)
    model(TOKENS).logits.square().mean().backward()
    expected = model.model.layers[0].self_attn.q_norm.weight.grad
    torch.testing.assert_close(sum(run(gradient_of_the_query_norm, path, ranks=2)), expected, rtol=1e-3, atol=1e-6)


@pytest.fixture
def ministral(tmp_path):
    """Its queries are scaled from the fifth token on."""
    rope = {**transformers.Ministral3Config().rope_parameters, "original_max_position_embeddings": 4}
    return families.save(tmp_path, MINISTRAL, rope_parameters=rope, max_position_embeddings=64)


@pytest.mark.core(">=0.17")
def test_ministral_in_a_packed_batch(ministral):
    assert_logits(run(packed_logits, ministral), reference(ministral, MINISTRAL))


def logits_after_a_cache(path):
    from megatron.core.inference.contexts import StaticInferenceContext

    start()
    (model,), context, rows = Driver(path).build(), StaticInferenceContext(2, 16), []
    places = torch.arange(16).expand(2, 16)
    for part in (slice(0, 14), slice(14, 15), slice(15, 16)):
        with torch.no_grad():
            cached = {"inference_context": context, "runtime_gather_output": True}
            rows.append(model.language_model.eval()(TOKENS[:, part], places[:, part], None, **cached)[:, -1])
        context.sequence_len_offset = part.stop
    return torch.stack(rows, 1)


@pytest.mark.core(">=0.17")
def test_ministral_after_a_cache(ministral):
    expected = reference(ministral, MINISTRAL)(TOKENS).logits[:, -3:]
    torch.testing.assert_close(run(logits_after_a_cache, ministral), expected, rtol=0, atol=1e-4)


@pytest.mark.core(">=0.17")
def test_ministral_under_context_parallelism(ministral):
    first, second = run(logits, ministral, {"input_ids": TOKENS}, {"cp": 2}, context_parallel_size=2, ranks=2)
    assert_logits(torch.cat([first[:, :4], second, first[:, 4:]], 1), reference(ministral, MINISTRAL))


if matches(">=5", "transformers") and matches(">=0.16"):

    def test_ministral_under_sequence_parallelism(ministral):
        assert families.verdict(ministral, "TP") == (families.EXACT, "")


def save_gemma(tmp_path):
    """An image of four tokens, and a window of eight."""
    config = json.loads(Path(families.save(tmp_path, GEMMA), "config.json").read_text())
    config["vision_config"].update(image_size=8, patch_size=2, layer_norm_eps=1e-2)
    model = families.model_class(GEMMA)(transformers.Gemma3Config(**{**config, "mm_tokens_per_image": 4}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    tokens = TOKENS.clone()
    tokens[:, 7:11] = model.config.image_token_id
    return str(tmp_path), {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 8, 8)}


@pytest.fixture
def gemma(tmp_path):
    return save_gemma(tmp_path)


def assert_gemmas_logits(got, path, inputs):
    model = reference(path, GEMMA)
    assert_logits(got, model, **inputs, token_type_ids=(inputs["input_ids"] == model.config.image_token_id).long())


@pytest.mark.core(">=0.16")
@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}], ids=["one", "tp", "pp"])
def test_gemmas_image_tokens_see_each_other(gemma, layout):
    path, inputs = gemma
    got = run(logits, path, inputs, layout, ranks=1 + len(layout))[-1]
    assert_gemmas_logits(got, path, inputs)
    if not layout and matches("<0.19"):
        assert (run_without("megatron-bridge-gemma3-images", logits, path, inputs) - got).abs().max() > 0.01


@pytest.mark.core(">=0.16,<0.19")
def test_gemmas_images_are_refused_under_context_parallelism(gemma):
    for error in run(error_of, logits, *gemma, {"cp": 2}, context_parallel_size=2, ranks=2):
        assert "cannot all see each other" in error


def packed_with_images(path, inputs):
    start()
    return forward(Driver(path).build(), {**packed(), **inputs, "input_ids": inputs["input_ids"].view(1, -1)})


@pytest.mark.core(">=0.16,<0.19")
def test_gemmas_images_are_refused_in_a_packed_batch(gemma):
    assert "cannot all see each other" in run(error_of, packed_with_images, *gemma)


@pytest.mark.core(">=0.16,<0.19")  # later releases refuse context parallelism
def test_gemmas_text_under_context_and_sequence_parallelism(gemma):
    parts = run(logits, gemma[0], {"input_ids": TOKENS}, {"tp": 2, "cp": 2}, context_parallel_size=2, ranks=4)
    assert_logits(torch.cat([parts[0][:, :4], parts[2], parts[0][:, 4:]], 1), reference(gemma[0], GEMMA))


def test_qwen2_5_vl_keeps_packed_sequences_apart(tmp_path):
    path = families.save(tmp_path, QWEN2_5)
    assert_logits(run(packed_logits, path), reference(path, QWEN2_5))


@pytest.mark.parametrize("family", [QWEN2_5, pytest.param(QWEN3, marks=pytest.mark.core(">=0.16"))])
def test_qwen_vl_with_megatrons_causal_mask(tmp_path, family):
    path, mask = families.save(tmp_path, family), torch.ones(2, 1, 16, 16, dtype=torch.bool).triu(1)
    assert_logits(run(logits, path, {"input_ids": TOKENS, "attention_mask": mask}), reference(path, family))


def gathered(path):
    start(tp=2)
    (model,) = Driver(path).build()
    with torch.no_grad():
        output = model.eval()(input_ids=TOKENS, position_ids=None, attention_mask=None, runtime_gather_output=True)
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.core(">=0.16")
def test_qwen3_vl_gathers_its_output(tmp_path):
    path = families.save(tmp_path, QWEN3)
    assert_logits(run(gathered, path, ranks=2)[0], reference(path, QWEN3))


@pytest.mark.core("==0.16.*")
def test_qwen3_vl_refuses_context_parallelism_on_0_3(checkpoint):
    saved = checkpoint("qwen3_vl")
    for error in run(error_of, logits, saved.path, saved.inputs, {"cp": 2}, **TWO_CONTEXT_RANKS, ranks=2):
        assert "It needs megatron-bridge 0.4" in error


@pytest.mark.core(">=0.17")
def test_qwen3_vl_under_context_parallelism(checkpoint):
    saved = checkpoint("qwen3_vl")
    inputs = {**saved.inputs, "position_ids": None}
    first, second = run(logits, saved.path, inputs, {"cp": 2}, **TWO_CONTEXT_RANKS, ranks=2)
    torch.testing.assert_close(torch.cat([first[:, :4], second, first[:, 4:]], 1), saved.logits, rtol=0, atol=1e-4)


def logits_of_packed_rows(saved, mask):
    start()
    inputs = {**saved.inputs, "position_ids": None, "attention_mask": mask}
    return forward(Driver(saved.path).build(), {**inputs, "packed_seq_params": packed()["packed_seq_params"]})


@pytest.mark.core(">=0.17")
@pytest.mark.parametrize("dtype", [None, torch.int64, torch.bool], ids=str)
def test_qwen3_vl_packs_rows_by_any_type_of_mask(checkpoint, dtype):
    saved = checkpoint("qwen3_vl")
    got = run(logits_of_packed_rows, saved, dtype and torch.ones_like(TOKENS, dtype=dtype))
    torch.testing.assert_close(got.view_as(saved.logits), saved.logits, rtol=0, atol=1e-4)


@pytest.mark.core("==0.17.*")
def test_symptom_of_a_mask_of_integers(checkpoint):
    saved = checkpoint("qwen3_vl")
    text = saved._replace(inputs={"input_ids": TOKENS})
    got = run_without("megatron-bridge-qwen-vl-arguments", logits_of_packed_rows, text, torch.ones_like(TOKENS))
    assert distance(got.view(2, 16, -1), reference(saved.path, QWEN3)) > 0.01


def gradient_of_the_tower(saved):
    start(cp=2)
    (model,) = Driver(saved.path, **TWO_CONTEXT_RANKS, vision_dp_when_cp=True, freeze_vision_model=False).build()
    output = model.eval()(**saved.inputs, position_ids=None, attention_mask=None)
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    return model.vision_model.patch_embed.proj.weight.grad


@pytest.mark.core(">=0.17")
def test_qwen3_vls_tower_learns_from_every_rank(checkpoint):
    saved = checkpoint("qwen3_vl")
    model = reference(saved.path, QWEN3)
    kinds = (saved.inputs["input_ids"] == model.config.image_token_id).int()
    model(**saved.inputs, mm_token_type_ids=kinds).logits.square().sum().backward()
    expected = model.model.visual.patch_embed.proj.weight.grad
    assert (sum(run(gradient_of_the_tower, saved, ranks=2)) - expected).norm() < 1e-4 * expected.norm()


@example("megatron-bridge-qwen-vl-arguments", core=">=0.17,<0.20")
def packed_rows():
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import preprocess_packed_seqs

    return preprocess_packed_seqs(torch.arange(1, 17).view(2, 8), torch.arange(8) < torch.tensor([[8], [1]]))[0]


def packed_on_four_ranks():
    start(cp=4)
    return packed_rows().flatten().tolist()


@pytest.mark.core(">=0.17")
def test_qwen3_vl_packs_a_sequence_of_one_token():
    assert run(packed_on_four_ranks, ranks=4) == [[1, 8, 9, 0], [2, 7, 0, 0], [3, 6, 0, 0], [4, 5, 0, 0]]


def distance(got, model, **inputs):
    return (got - model(**{"input_ids": TOKENS, **inputs}).logits).abs().max()


@pytest.mark.core(">=0.17,<0.20")
def test_symptom_of_square_experts(tmp_path):
    path = families.save(tmp_path, GPT_OSS, intermediate_size=16)
    got = run_without("megatron-bridge-family-weights", logits, path, {"input_ids": TOKENS})
    assert distance(got, reference(path, GPT_OSS)) > 0.01


@pytest.mark.core(">=0.16")
def test_symptom_of_olmoes_norms(tmp_path):
    with pytest.raises(RuntimeError, match=r"normalized_shape"):
        run_without("megatron-bridge-olmoe-norms", gradient_of_the_query_norm, families.save(tmp_path, OLMOE), ranks=2)


@pytest.mark.core(">=0.17,<0.20")
def test_symptom_of_ministral(ministral):
    assert "lm_head.weight" in run_without("megatron-bridge-ministral", error_of, packed_logits, ministral)
    config = transformers.AutoConfig.from_pretrained(ministral)
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    config.save_pretrained(ministral)
    got = run_without("megatron-bridge-ministral", packed_logits, ministral)
    assert distance(got, reference(ministral, MINISTRAL)) > 0.01


@pytest.mark.core(">=0.16")
def test_symptom_of_gemmas_projector(gemma):
    with pytest.raises(RuntimeError, match=r"64, 64\]' is invalid"):
        run_without("megatron-bridge-gemma3-projector", logits, *gemma)


@pytest.mark.core(">=0.16,<0.18")
def test_symptom_of_the_dropped_gather(tmp_path):
    path = families.save(tmp_path, QWEN3)
    got = run_without("megatron-bridge-qwen-vl-arguments", gathered, path, ranks=2)[0]
    assert 2 * got.shape[-1] == reference(path, QWEN3).config.text_config.vocab_size


@pytest.mark.core(">=0.19")
def test_symptom_of_qwen3_vls_own_attention(checkpoint):
    saved, patch = checkpoint("qwen3_vl"), "megatron-bridge-qwen3-vl-local-attention"
    inputs = {**saved.inputs, "position_ids": None}
    second = run_without(patch, logits, saved.path, inputs, {"cp": 2}, **TWO_CONTEXT_RANKS, ranks=2)[1]
    assert (second - saved.logits[:, 4:12]).abs().max() > 0.01
