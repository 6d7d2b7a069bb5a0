"""`megatron.training` as a program for 0.17 uses it: a resume must continue the uninterrupted run."""

import contextlib
import sys
import tempfile
from unittest import mock

import pytest
import torch

from tests.support.examples import example
from tests.support.processes import patched, stock

pytestmark = pytest.mark.core(">=0.17")

FLAGS = """
    --num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 1 --vocab-size 64 --transformer-impl local --no-rope-fusion --no-one-logger
    --no-persist-layer-norm --hidden-dropout 0 --attention-dropout 0 --own-flag 7
"""
TRAINING = "--lr 0.01 --train-iters 4 --lr-decay-style linear --eval-iters 0 --eval-interval 9 --log-interval 1"
PARSING = {"args_defaults": {"tokenizer_type": "NullTokenizer"}}


def own_flag(parser):
    parser.add_argument("--own-flag", type=int)
    return parser


def initialize(flags="", **options):
    from megatron.training import get_args, initialize_megatron

    with mock.patch.object(sys, "argv", ["program", *f"{FLAGS} {flags} --unknown-flag".split()]):
        initialize_megatron(own_flag, ignore_unknown_args=True, **PARSING, **options)
    return get_args()


@contextlib.contextmanager
def forgetting():
    from megatron.core.num_microbatches_calculator import unset_num_microbatches_calculator
    from megatron.core.rerun_state_machine import destroy_rerun_state_machine
    from megatron.training.global_vars import destroy_global_vars

    try:
        yield
    finally:
        for forget in (destroy_global_vars, unset_num_microbatches_calculator, destroy_rerun_state_machine):
            forget()


@example("training-entry-points")
@example("training-run-config")
@example("training-script-names")
def parsed():
    from megatron.training import get_timers, get_tokenizer

    with forgetting():
        args = initialize(allow_no_cuda=True, skip_mpu_initialization=True)
        return args.own_flag, args.padded_vocab_size, get_tokenizer().tokenize("3 5"), get_timers() is not None


def test_initialize_megatron_parses_the_command_line():
    assert patched(parsed) == (7, 128, [3, 5], True)


@pytest.mark.core(">=0.18")
def test_it_does_not_without_the_patch():
    with pytest.raises((TypeError, ImportError), match=r"ignore_unknown_args|triton"):
        stock(parsed)


def provider(pre_process=True, post_process=True, **_):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.training import get_args
    from megatron.training.arguments import core_transformer_config_from_args

    return GPTModel(core_transformer_config_from_args(get_args()), get_gpt_layer_local_spec(), 128, 16)


def batch(step):
    tokens = torch.randint(64, (1, 17), generator=torch.Generator().manual_seed(step % 2))
    return {"input_ids": tokens[:, :-1], "position_ids": torch.arange(16)[None], "labels": tokens[:, 1:]}


def train_twice(folder):
    """Steps 2 and 3, then the same after loading the checkpoint of step 2 from a folder that is named late."""
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.training import get_model
    from megatron.training.checkpointing import load_checkpoint, save_checkpoint
    from megatron.training.training import get_optimizer_param_scheduler

    args = initialize(f"{TRAINING} --save {folder} --save-interval 2")
    model = get_model(provider)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, min_lr=0.0), model)
    scheduler = get_optimizer_param_scheduler(optimizer)

    def step(number):
        model[0].zero_grad_buffer()
        optimizer.zero_grad()
        (loss := model[0](**batch(number), attention_mask=None).mean()).backward()
        optimizer.step()
        scheduler.step(1)
        args.consumed_train_samples += 1
        return loss.item()

    step(0), step(1)
    save_checkpoint(2, model, optimizer, scheduler, 0)
    losses = [step(2), step(3), step(4)]
    args.load, args.consumed_train_samples = folder, 0
    scheduler = get_optimizer_param_scheduler(optimizer)
    iteration, _ = load_checkpoint(model, optimizer, scheduler)
    return (iteration, args.consumed_train_samples), losses, [step(2), step(3), step(4)]


@pytest.mark.ci("0.20", "0.21")
def test_load_checkpoint_restores_the_optimizer_and_follows_the_arguments():
    with tempfile.TemporaryDirectory() as folder:
        position, losses, resumed = patched(train_twice, folder)
    assert position == (2, 2)
    assert resumed == losses


def pretrain_as_in_17():
    from megatron.core.enums import ModelType
    from megatron.training import get_args, pretrain

    built, losses = [], []

    def own_provider(*args, **kwargs):
        built.append(get_args().own_flag)
        return provider(*args, **kwargs)

    def forward_step(data, model):
        loss = model(**batch(0), attention_mask=None).mean()
        losses.append(loss.item())
        return loss, lambda loss: (loss, {"lm loss": loss.detach()})

    def datasets(sizes, **_):
        return torch.arange(8), None, None

    sys.argv[1:] = f"{FLAGS} {TRAINING} --num-workers 0".split()
    pretrain(
        datasets, own_provider, ModelType.encoder_or_decoder, forward_step, extra_args_provider=own_flag, **PARSING
    )
    return built, losses


@pytest.mark.ci("0.18", "0.21")
def test_pretrain_trains_the_programs_own_model():
    built, losses = patched(pretrain_as_in_17)
    assert built == [7]
    assert len(losses) == 4
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.3
