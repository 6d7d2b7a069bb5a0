"""Drive slime's Megatron backend from its command line to its training step, without Ray and without SGLang."""

import os
import sys
from unittest import mock

import torch

from tests.clients import absent, installed, ppo, reference, weights

_MODEL = f"""
    --num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --kv-channels 16 --swiglu
    --group-query-attention --num-query-groups 2 --qk-layernorm --disable-bias-linear --normalization RMSNorm
    --norm-epsilon 1e-6 --use-rotary-position-embeddings --rotary-base 500 --vocab-size {reference.VOCABULARY}
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
"""
_TRAINING = f"""
    --debug-train-only --actor-num-nodes 1 --actor-num-gpus-per-node 1 --num-rollout {ppo.STEPS}
    --rollout-batch-size {ppo.BATCH} --global-batch-size {ppo.BATCH} --micro-batch-size {ppo.MICRO_BATCH}
    --lr {ppo.LR} --lr-decay-style constant --weight-decay {ppo.WEIGHT_DECAY} --adam-beta2 0.999
    --eps-clip {ppo.NO_CLIP} --value-clip {ppo.NO_CLIP} --calculate-per-token-loss --data-pad-size-multiplier 4
"""
_UNFUSED = """
    --transformer-impl local --no-rope-fusion --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion
"""


def start():
    installed.use("slime", "checkout")
    absent.pretend("sglang", "sglang_router", "wandb", to="slime")
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    with mock.patch("torch.cuda.is_available", return_value=True):  # slime chooses its device once
        import slime.backends.megatron_utils  # noqa: F401


def parse(model_path):
    from slime.utils.arguments import parse_args

    sys.argv[1:] = ["--hf-checkpoint", model_path, "--ref-load", model_path, *(_MODEL + _TRAINING + _UNFUSED).split()]
    return parse_args()


def _batches(**extra):
    from slime.backends.megatron_utils.data import DataIterator

    data = ppo.rollouts()
    tokens = [row[mask.bool()] for row, mask in zip(data["input_ids"], data["attention_mask"], strict=True)]
    lengths = data["response_mask"].sum(1).tolist()
    per_token = {"loss_masks": data["response_mask"], "advantages": data["advantages"], "returns": data["returns"]}
    samples = {"tokens": tokens, "total_lengths": list(map(len, tokens)), "response_lengths": lengths}
    for name, rows in {**per_token, **extra}.items():
        samples[name] = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return [DataIterator(samples, torch.arange(ppo.BATCH).view(-1, ppo.MICRO_BATCH).tolist())]


def train(model_path, role):
    start()
    arguments = parse(model_path)
    from slime.backends.megatron_utils import initialize, loss
    from slime.backends.megatron_utils import model as backend

    # slime has no option for fp32, which a tight comparison needs.
    vars(arguments).update(bf16=False, params_dtype=torch.float32, pipeline_dtype=torch.float32)
    arguments.loss_type = {"actor": "policy_loss", "critic": "value_loss"}[role]
    with mock.patch("numpy.__version__", "1.26"):  # asserted for the sake of `np.product`, which mcompat supplies
        initialize.init(arguments)
    model, optimizer, scheduler = backend.setup_model_and_optimizer(arguments, role)
    weights.load(model[0], ppo.model("Qwen3", role).state_dict())
    optimizer.reload_model_params()
    count = ppo.BATCH // ppo.MICRO_BATCH

    def predict():
        read, name = (loss.get_values, "values") if role == "critic" else (loss.get_log_probs_and_entropy, "log_probs")
        rows = backend.forward_only(read, arguments, model, _batches(), [count])[name]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    # What slime's `train` sets around its steps.
    backend.get_model_config(model[0]).finalize_model_grads_func = backend.finalize_model_grads
    predictions, norms = [predict()], []
    for step in range(ppo.STEPS):
        batches = _batches(log_probs=predictions[0], values=predictions[0])
        norms.append(
            backend.train_one_step(arguments, step, 0, batches, model, optimizer, scheduler, count, ppo.BATCH)[1]
        )
        predictions.append(predict())
    return {"predictions": torch.stack(predictions), "gradient_norms": torch.tensor(norms)}
