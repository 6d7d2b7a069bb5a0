"""PPO with a Megatron actor and critic, and a transformers model as the rollout engine.

    torchrun --nproc-per-node 1 examples/ppo.py --bridge mbridge

Each token of a reply earns 1 if it contains the letter "e". More processes add data parallelism, or with `--cp`
context parallelism. Qwen3-VL, through megatron-bridge, gets a picture with each prompt.
"""

import argparse
import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("MCOMPAT_DEVICE", "cpu")

import mcompat.auto  # isort: skip

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from ppo_batch import PackedBatch, log_probs
from ppo_prompts import make_prompts, sees
from rich.console import Console
from rich.progress import track
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

CLIP, DISCOUNT = 0.2, 0.3


def load_with_mbridge(name, dtype, hooks):
    """The model, and a function that streams its weights under Hugging Face names."""
    from mbridge import AutoBridge

    bridge = AutoBridge.from_pretrained(name, dtype=dtype)
    chunks = bridge.get_model(name, bf16=dtype == torch.bfloat16, post_model_creation_callbacks=hooks)
    return chunks[0], lambda: bridge.export_weights(chunks)


def load_with_megatron_bridge(name, dtype, hooks):
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(name)
    provider = bridge.to_megatron_provider()
    provider.params_dtype, provider.bf16, provider.fp16 = dtype, dtype == torch.bfloat16, False
    provider.context_parallel_size = parallel_state.get_context_parallel_world_size()
    provider.calculate_per_token_loss = True  # Qwen3-VL demands it under context parallelism
    for hook in hooks:
        provider.register_pre_wrap_hook(hook, prepend=True)
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False)
    return chunks[0], lambda: bridge.export_hf_weights(chunks, show_progress=False)


LOADERS = {"mbridge": load_with_mbridge, "megatron-bridge": load_with_megatron_bridge}


class Learner:
    def __init__(self, model, lr, dtype):
        self.model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        config = OptimizerConfig(lr=lr, weight_decay=0.0, params_dtype=dtype, bf16=dtype == torch.bfloat16)
        self.optimizer = get_megatron_optimizer(config, [self.model])

    def step(self, loss):
        loss.backward()
        # Megatron divides by the sum of this count. With one from each rank, that is the mean over the ranks.
        count = loss.new_ones((), dtype=torch.int) if self.model.config.calculate_per_token_loss else None
        finalize_model_grads([self.model], count)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.zero_grad_buffer()


@torch.no_grad()
def sync(rollout, stream):
    weights = rollout.state_dict()
    for name, weight in stream:
        weights[name].copy_(weight)


@torch.no_grad()
def sample(rollout, tokenizer, prompts, length):
    """Each sequence as (prompt, reply), and the engine's log-probabilities of all reply tokens."""
    plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    stop = {"max_new_tokens": length, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    output = rollout.generate(**prompts, **plain, **stop, output_logits=True, return_dict_in_generate=True)
    replies = output.sequences[:, prompts["input_ids"].shape[1] :]
    ends = replies == tokenizer.eos_token_id
    live = ends.cumsum(1) - ends.long() == 0
    rows = zip(prompts["input_ids"], prompts["attention_mask"].bool(), replies, live, strict=True)
    sequences = [(prompt[real], reply[kept]) for prompt, real, reply, kept in rows]
    return sequences, log_probs(torch.stack(output.logits, 1)[live], replies[live])


def rewards_of(reply, tokenizer):
    return torch.tensor([float("e" in tokenizer.decode([token])) for token in reply.tolist()], device=reply.device)


def discounted(rewards):
    steps = torch.arange(len(rewards), device=rewards.device)
    return (DISCOUNT ** (steps - steps[:, None]).abs()).triu() @ rewards


def train(actor, critic, batch, rewards, old_log_probs, epochs):
    """Returns how far the actor's log-probabilities were from the rollout engine's, before its first update."""
    returns = torch.cat([discounted(row) for row in rewards])
    for epoch in range(epochs):
        values, log_ratio = batch.values(critic.model), batch.log_probs(actor.model) - old_log_probs
        if epoch == 0:
            gap = log_ratio.abs().max().item()
            advantages = returns - values.detach()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        ratio = log_ratio.exp()
        actor.step(-torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean())
        critic.step((values - returns).square().mean())
    return gap


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bridge", choices=LOADERS, default="mbridge")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=16, help="replies for each process and step")
    parser.add_argument("--length", type=int, default=8, help="most tokens in a reply")
    parser.add_argument("--epochs", type=int, default=1, help="updates on each batch")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--cp", type=int, default=1, help="processes that share each sequence")
    parser.add_argument("--bf16", action="store_true", help="TransformerEngine needs it for packed batches")
    args = parser.parse_args()
    if min(args.steps, args.batch - 1, args.length, args.epochs, args.cp) < 1:
        parser.error("--steps, --length, --epochs and --cp must be at least 1, and --batch at least 2")
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if int(os.environ["WORLD_SIZE"]) % args.cp:
        parser.error("the number of processes must be a multiple of --cp")
    return args


def main():
    args = parse_arguments()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(context_parallel_size=args.cp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    dtype, tolerance = (torch.bfloat16, 1.0) if args.bf16 else (torch.float32, 1e-3)

    # First, because this downloads the weights, which mbridge does not do.
    kind = AutoModelForImageTextToText if sees(AutoConfig.from_pretrained(args.model)) else AutoModelForCausalLM
    rollout = kind.from_pretrained(args.model).to(dtype).cuda().eval()
    policy, stream = LOADERS[args.bridge](args.model, dtype, [])
    value_model, _ = LOADERS[args.bridge](args.model, dtype, [mcompat.attach_value_head])
    for name, parameter in value_model.named_parameters():
        if name.endswith("value_weight"):
            parameter.data.zero_()  # a random head would drown the first advantages in noise
    actor, critic = Learner(policy, args.lr, dtype), Learner(value_model, args.lr, dtype)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    torch.manual_seed(parallel_state.get_data_parallel_rank())  # context-parallel ranks sample the same replies
    console = Console(quiet=torch.distributed.get_rank() != 0, highlight=False)
    for step in track(range(args.steps), "PPO", console=console):
        sync(rollout, stream())
        prompts, images = make_prompts(rollout, tokenizer, args.batch)
        sequences, old_log_probs = sample(rollout, tokenizer, prompts, args.length)
        rewards = [rewards_of(reply, tokenizer) for _, reply in sequences]
        gap = train(actor, critic, PackedBatch(sequences, images), rewards, old_log_probs, args.epochs)
        if not gap < tolerance:
            raise SystemExit(f"the rollout model's log-probabilities are {gap:.1e} away from Megatron's")
        mean = torch.cat(rewards).mean() / torch.distributed.get_world_size()
        torch.distributed.all_reduce(mean)
        curve = "#" * round(30 * mean.item())
        console.print(f"step {step:3}  log-prob gap {gap:.1e}  reward {mean.item():.3f} [green]{curve}")
    console.print(repr(tokenizer.decode(torch.cat(sequences[0]))), markup=False)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
