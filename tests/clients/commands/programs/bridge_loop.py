"""A user's script for megatron-bridge's loop: `bridge_loop.py FOLDER import|first|second [lora]`."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as c
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core import parallel_state

FOLDER, STAGE, LORA = Path(sys.argv[1]), sys.argv[2], "lora" in sys.argv[3:]
JOB = torch.load(FOLDER / "job.pt")


@dataclass
class Rows(c.DatasetProvider):
    seq_length: int = JOB["length"]
    sequence_length: int = JOB["length"]  # its name in 0.2
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        return JOB["rows"], None, None


def configure(bridge):
    model = bridge.to_megatron_provider(load_weights=not LORA and STAGE == "first")
    model.seq_length, model.calculate_per_token_loss = JOB["length"], True
    config = c.ConfigContainer(
        model=model,
        peft=LoRA(dim=8) if LORA else None,
        dataset=Rows(dataloader_type="single", num_workers=0, persistent_workers=False),
        tokenizer=c.TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(FOLDER / "model")),
        train=c.TrainingConfig(train_iters=JOB["steps"], global_batch_size=JOB["batch"], micro_batch_size=2),
        optimizer=c.OptimizerConfig(lr=JOB["lr"], min_lr=0.0, weight_decay=0.0, use_distributed_optimizer=True),
        scheduler=c.SchedulerConfig(lr_decay_style="constant", start_weight_decay=0.0, end_weight_decay=0.0),
        logger=c.LoggerConfig(log_interval=1, tensorboard_dir=str(FOLDER / STAGE / "log")),
        checkpoint=c.CheckpointConfig(
            save=str(FOLDER / STAGE),
            save_interval=JOB["saved_at"],
            load=str(FOLDER / "first") if STAGE == "second" else None,
            pretrained_checkpoint=str(FOLDER / "imported") if LORA else None,
        ),
        mixed_precision="bf16_mixed",
    )
    getattr(config, "validation", config.train).eval_iters = 0
    return config


if __name__ == "__main__":
    if STAGE == "import":
        AutoBridge.import_ckpt(FOLDER / "model", FOLDER / "imported")
        sys.exit()
    bridge = AutoBridge.from_hf_pretrained(FOLDER / "model")
    (finetune if LORA else pretrain)(configure(bridge), forward_step)
    export = getattr(bridge, "export_adapter_ckpt" if LORA else "export_ckpt", None)
    if STAGE == "second" and export:
        if torch.distributed.is_initialized():  # 0.2's loop leaves its groups, and its export starts its own
            parallel_state.destroy_model_parallel()
            torch.distributed.destroy_process_group()
        export(FOLDER / STAGE / f"iter_{JOB['exported_at']:07}", FOLDER / "export")
