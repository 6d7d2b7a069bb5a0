"""Fine-tuning on short conversations, in transformers: the losses that each framework's command has to log."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from tests.clients import reference
from tests.clients.commands import pair

STEPS, SAVED_AT, EXPORTED_AT, BATCH, MICRO_BATCH, LR = 5, 2, 4, 4, 2, 3e-3
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "user", "assistant")
WORDS = [*SPECIAL, *(f"w{index}" for index in range(len(SPECIAL), reference.VOCABULARY))]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _conversations():
    """Of different lengths. The answers use few words, so that each step lowers the loss clearly."""
    generator = torch.Generator().manual_seed(0)

    def words(count, among):
        return " ".join(WORDS[index] for index in torch.randint(5, among, (count,), generator=generator))

    return [(words(2 + row % 3, len(WORDS)), words(3 + row % 5, 12)) for row in range((STEPS + 1) * BATCH)]


ROWS = _conversations()
MESSAGES = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in ROWS]


def save_model(folder):
    """In a form that transformers 4 and 5 both read, since the two runs of a pair may differ in that."""
    reference.model("Qwen3").bfloat16().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if "rope_parameters" in config:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=SPECIAL[0]))
    words.pre_tokenizer = WhitespaceSplit()
    words.add_special_tokens(list(SPECIAL[:3]))
    words.save(str(folder / "tokenizer.json"))
    tokenizer = {"pad_token": SPECIAL[0], "eos_token": SPECIAL[2], "chat_template": TEMPLATE}
    tokenizer["model_input_names"] = ["input_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(
        json.dumps({**tokenizer, "tokenizer_class": "PreTrainedTokenizerFast"})
    )
    return folder


def save_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def batches(order=None):
    """Each step's rows, as their tokens and the number of these that the answer takes."""
    rows = []
    for question, answer in (ROWS[index] for index in order or range(len(ROWS))):
        text = f"<|im_start|> user {question} <|im_end|> <|im_start|> assistant {answer} <|im_end|>"
        rows.append((torch.tensor([WORDS.index(word) for word in text.split()]), len(answer.split()) + 1))
    return [rows[step * BATCH : (step + 1) * BATCH] for step in range(STEPS)]


def loss(model, batch):
    """The mean over the answers' tokens. Each row runs alone."""
    logits = [model(tokens[None]).logits[0, -count - 1 : -1] for tokens, count in batch]
    labels = [tokens[-count:] for tokens, count in batch]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))


def load(folder):
    """In fp32. Every weight of the model must be in the folder."""
    rope = json.loads((folder / "config.json").read_text()).get("rope_parameters")
    for_4 = {"rope_theta": rope["rope_theta"]} if rope and transformers.__version__ < "5" else {}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **for_4)
    assert not any(report.values()), report
    return model.float()


def train(model, steps, warm_up=False):
    """Each step's loss. With `warm_up`, the first step has a rate of 0."""
    optimizer, losses = reference.adamw(model, LR, weight_decay=0.0), {}
    for step, batch in enumerate(steps):
        for group in optimizer.param_groups:
            group["lr"] = 0.0 if warm_up and not step else LR
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses[step] = value.item()
    return losses


def check(folder, steps, losses, resumed, export):
    """`export` is the folder that the resumed run wrote after `EXPORTED_AT` steps: a whole model, or an adapter."""
    if (export / "adapter_config.json").exists():
        import peft

        model = peft.PeftModel.from_pretrained(load(folder), export)
    else:
        model = load(export)
    at_export = loss(model, steps[EXPORTED_AT]).item()
    assert at_export == pytest.approx(losses[EXPORTED_AT], abs=pair.FROM_TRANSFORMERS)
    assert at_export < loss(load(folder), steps[EXPORTED_AT]) - 0.1
    if "LoRA" in pair.JOB:  # it starts from the framework's own random numbers, so only these two steps can be followed
        expected = {0: loss(load(folder), steps[0]).item(), EXPORTED_AT: at_export}
    else:
        expected = train(load(folder), steps)
    pair.check(losses, expected, resumed, SAVED_AT)
