"""verl's `sft_trainer`."""

import re

import pandas
import torch

from tests.clients.commands import chat, pair

LORA = "LoRA" in pair.JOB


def train(site, folder, output, *options):
    common = f"""
        engine=megatron optim=megatron engine.vanilla_mbridge={"mbridge" in site.path} model.path={folder}/model
        data.train_files={folder}/data.parquet data.train_batch_size={chat.BATCH} data.num_workers=0
        optim.lr={chat.LR} optim.weight_decay=0 optim.lr_decay_style=constant
        trainer.logger=[console] trainer.total_training_steps={chat.STEPS} trainer.save_freq={chat.SAVED_AT}
        trainer.default_local_dir={folder}/{output} {"model.lora.rank=8" if LORA else ""}
    """
    log = site.run(pair.torchrun("-m", "verl.trainer.sft_trainer", *common.split(), *options), folder)
    return [float(loss) for loss in re.findall(r"train/loss:([\d.]+)", log)]


def test_train_save_resume_and_export(tmp_path):
    model = chat.save_model(tmp_path / "model")
    pandas.DataFrame(chat.MESSAGES).to_parquet(tmp_path / "data.parquet")
    steps = chat.batches(list(torch.utils.data.DistributedSampler(chat.ROWS, num_replicas=1, rank=0)))
    losses = train(pair.FIRST, tmp_path, "first")
    resume = f"trainer.resume_from_path={tmp_path}/first/global_step_{chat.SAVED_AT}"
    resumed = train(
        pair.SECOND, tmp_path, "second", "trainer.resume_mode=resume_path", resume, "engine.param_offload=True"
    )
    [weights] = (tmp_path / "second" / f"global_step_{chat.EXPORTED_AT}").rglob("*.safetensors")
    chat.check(model, steps, losses, resumed, weights.parent)
