"""ms-swift's `megatron sft`."""

import json

from tests.clients.commands import chat, pair

LORA = "LoRA" in pair.JOB


def train(site, folder, output, *options):
    common = f"""
        sft --model {folder}/model --model_type qwen3 --template chatml --check_model false --use_hf true
        --dataset {folder}/data.jsonl --dataset_shuffle false --train_dataloader_shuffle false
        --dataloader_num_workers 1 --tuner_type {"lora" if LORA else "full"} --padding_free {"packed" in pair.JOB}
        --micro_batch_size {chat.MICRO_BATCH} --global_batch_size {chat.BATCH} --train_iters {chat.STEPS}
        --lr {chat.LR} --lr_decay_style constant --weight_decay 0 --adam_beta2 0.999 --lora_dropout 0
        --logging_steps 1 --save_steps {chat.SAVED_AT} --output_dir {folder}/{output} --add_version false
    """
    site.run([*site.script("ms-swift", "megatron"), *common.split(), *options], folder, NPROC_PER_NODE="1")
    records = map(json.loads, (folder / output / "logging.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def test_train_save_resume_and_export(tmp_path):
    model = chat.save_model(tmp_path / "model")
    chat.save_lines(tmp_path / "data.jsonl", chat.MESSAGES)
    losses = train(pair.FIRST, tmp_path, "first", "--finetune", "true")
    saved = ("--mcore_adapter" if LORA else "--mcore_model", tmp_path / "first" / f"checkpoint-{chat.SAVED_AT}")
    resumed = train(pair.SECOND, tmp_path, "second", "--finetune", "false", *saved)
    chat.check(model, chat.batches(), losses, resumed, tmp_path / "second" / f"checkpoint-{chat.EXPORTED_AT}")
