"""`llamafactory-cli train` with ROLL's mcore_adapter."""

import json

from tests.clients.commands import chat, pair


def train(site, folder, output, *options):
    common = f"""
        train --model_name_or_path {folder}/model --stage sft --do_train --finetuning_type full --bf16
        --dataset_dir {folder} --dataset data --template chatml --cutoff_len 64
        --per_device_train_batch_size {chat.MICRO_BATCH} --gradient_accumulation_steps {chat.BATCH // chat.MICRO_BATCH}
        --calculate_per_token_loss --max_steps {chat.STEPS} --learning_rate {chat.LR} --lr_scheduler_type constant
        --logging_steps 1 --report_to none --save_steps {chat.SAVED_AT} --save_hf_model --output_dir {folder}/{output}
    """
    site.run([*site.script("llamafactory", "llamafactory-cli"), *common.split(), *options], folder, USE_MCA="1")
    history = json.loads((folder / output / "trainer_state.json").read_text())["log_history"]
    return [record["loss"] for record in history if "loss" in record]


def test_train_save_resume_and_export(tmp_path):
    model = chat.save_model(tmp_path / "model")
    chat.save_lines(tmp_path / "data.jsonl", [{"instruction": q, "input": "", "output": a} for q, a in chat.ROWS])
    (tmp_path / "dataset_info.json").write_text(json.dumps({"data": {"file_name": "data.jsonl"}}))
    losses = train(pair.FIRST, tmp_path, "first")
    saved = tmp_path / "first" / f"checkpoint-{chat.SAVED_AT}"
    resumed = train(pair.SECOND, tmp_path, "second", "--resume_from_checkpoint", saved)[chat.SAVED_AT :]
    chat.check(model, chat.batches(), losses, resumed, tmp_path / "second" / f"checkpoint-{chat.EXPORTED_AT}")
