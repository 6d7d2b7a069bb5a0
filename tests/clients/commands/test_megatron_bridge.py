"""megatron-bridge's `pretrain` and `finetune`."""

from pathlib import Path

import torch

from tests.clients.commands import chat, logs, pair

LORA, LENGTH = "LoRA" in pair.JOB, 32


def padded(tokens, answer):
    positions, end = torch.arange(LENGTH), len(tokens) - 1
    tokens = torch.nn.functional.pad(tokens, (0, LENGTH - end))
    mask = (positions >= end - answer) & (positions < end)
    row = {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": mask.float(), "position_ids": positions}
    return {**row, "attention_mask": torch.ones(1)}  # 0.2 wants the key, though it drops the value


def run(site, folder, stage):
    script = Path(__file__).parent / "programs" / "bridge_loop.py"
    site.run(pair.torchrun(script, folder, stage, *["lora"] * LORA), folder)


def test_train_save_resume_and_export(tmp_path):
    model, steps = chat.save_model(tmp_path / "model"), chat.batches()
    job = {"steps": chat.STEPS, "batch": chat.BATCH, "saved_at": chat.SAVED_AT, "exported_at": chat.EXPORTED_AT}
    job.update(lr=chat.LR, length=LENGTH, rows=[padded(*row) for batch in steps for row in batch])
    torch.save(job, tmp_path / "job.pt")
    if LORA:
        run(pair.FIRST, tmp_path, "import")
    run(pair.FIRST, tmp_path, "first")
    logs.go_back(tmp_path / "first", chat.SAVED_AT)
    run(pair.SECOND, tmp_path, "second")
    losses, resumed = (logs.losses(tmp_path / stage / "log") for stage in ("first", "second"))
    if LORA and pair.FIRST.core < "0.17":  # these bridges cannot export an adapter
        assert losses[-1] < chat.loss(chat.load(model), steps[-1]) - 0.1
        pair.check(losses, {0: chat.loss(chat.load(model), steps[0]).item()}, resumed, chat.SAVED_AT)
    else:
        chat.check(model, steps, losses, resumed, tmp_path / "export")
