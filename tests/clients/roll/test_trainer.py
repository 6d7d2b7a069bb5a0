"""ROLL's mcore_adapter, which has an option for the local layer spec and so runs whole without TransformerEngine."""

import pytest
import torch
import transformers

from tests.clients import installed, reference
from tests.support.processes import patched

STEPS, LR, WEIGHT_DECAY = 2, 1e-3, 0.5
TOKENS = torch.randint(2, reference.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


def fine_tune(model_path, output):
    installed.use("ROLL", "checkout")
    from mcore_adapter import McaTrainer, TrainingArguments
    from mcore_adapter.models import AutoModel

    arguments = TrainingArguments(
        output_dir=output,
        transformer_impl="local",
        moe_grouped_gemm=False,  # on by default from 0.21, and it needs TransformerEngine
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(TOKENS),
        learning_rate=LR,
        lr_scheduler_type="constant",
        weight_decay=WEIGHT_DECAY,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        use_cpu=True,
    )
    model = AutoModel.from_pretrained(model_path, arguments)
    # ROLL's hook for LoRA makes the logits a view, which Megatron's loss copies in bf16 but overwrites in fp32.
    model[0].output_layer._forward_hooks.clear()
    trainer = McaTrainer(
        model=model,
        args=arguments,
        tokenizer=transformers.AutoTokenizer.from_pretrained(model_path),
        train_dataset=[{"input_ids": row[:-1], "labels": row[1:]} for row in TOKENS],
        data_collator=transformers.default_data_collator,
    )
    trainer.train()
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


def expected(architecture):
    model, history = reference.model(architecture), []
    optimizer = reference.adamw(model, LR, WEIGHT_DECAY)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
    return history


@pytest.mark.parametrize("architecture", ["Qwen3", "Qwen3Moe"])
def test_the_trainer_loads_a_model_and_takes_the_steps_of_transformers(architecture, tmp_path):
    path = reference.save(architecture, tmp_path / "model")
    history = patched(fine_tune, path, str(tmp_path / "output"))
    # The trainer rounds what it logs to four places.
    torch.testing.assert_close(torch.tensor(history), torch.tensor(expected(architecture)), atol=1e-4, rtol=0)
