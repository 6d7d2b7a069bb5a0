"""PPO with a Megatron actor and critic, and vLLM, SGLang or transformers as the rollout engine.

    torchrun --nproc-per-node 1 examples/ppo.py --bridge mbridge --engine vllm

Each token of a reply earns 1 if it contains the letter "e". More processes add data parallelism, or with `--tp` and
`--cp` tensor and context parallelism. Qwen3-VL, through megatron-bridge and transformers, gets pictures too.
"""

import argparse
import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("MCOMPAT_DEVICE", "cpu")

import mcompat.auto  # isort: skip

from huggingface_hub import snapshot_download
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from ppo_batch import PackedBatch
from ppo_engines import ENGINES
from ppo_prompts import PROMPTS
from rich.console import Console
from rich.progress import track
from transformers import AutoTokenizer

from mcompat.rollout import check_agreement, sync_weights

CLIP, DISCOUNT = 0.2, 0.3


def load_with_mbridge(name, dtype, hooks):
    from mbridge import AutoBridge

    bridge = AutoBridge.from_pretrained(name, dtype=dtype)
    chunks = bridge.get_model(name, bf16=dtype == torch.bfloat16, post_model_creation_callbacks=hooks)
    return chunks[0], bridge


def load_with_megatron_bridge(name, dtype, hooks):
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(name)
    provider = bridge.to_megatron_provider()
    provider.params_dtype, provider.bf16, provider.fp16 = dtype, dtype == torch.bfloat16, False
    provider.tensor_model_parallel_size = parallel_state.get_tensor_model_parallel_world_size()
    provider.sequence_parallel = provider.tensor_model_parallel_size > 1
    provider.context_parallel_size = parallel_state.get_context_parallel_world_size()
    provider.calculate_per_token_loss = True  # Qwen3-VL demands it under context parallelism
    for hook in hooks:
        provider.register_pre_wrap_hook(hook, prepend=True)
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False)
    return chunks[0], bridge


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
    parser.add_argument("--engine", choices=ENGINES, default="transformers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=16, help="replies for each process and step")
    parser.add_argument("--length", type=int, default=8, help="most tokens in a reply")
    parser.add_argument("--epochs", type=int, default=1, help="updates on each batch")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--tp", type=int, default=1, help="processes that share each layer")
    parser.add_argument("--cp", type=int, default=1, help="processes that share each sequence")
    parser.add_argument("--bf16", action="store_true", help="TransformerEngine needs it for packed batches")
    args = parser.parse_args()
    if min(args.steps, args.batch - 1, args.length, args.epochs, args.tp, args.cp) < 1:
        parser.error("--steps, --length, --epochs, --tp and --cp must be at least 1, and --batch at least 2")
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if int(os.environ["WORLD_SIZE"]) % (args.tp * args.cp):
        parser.error("the number of processes must be a multiple of --tp times --cp")
    return args


def main():
    args = parse_arguments()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(args.tp, context_parallel_size=args.cp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    dtype, tolerance = (torch.bfloat16, 1.0) if args.bf16 else (torch.float32, 1e-3)

    files = ["*.json", "*.txt", "*.model", "*.safetensors"]
    path = args.model if os.path.isdir(args.model) else snapshot_download(args.model, allow_patterns=files)
    policy, bridge = LOADERS[args.bridge](path, dtype, [])
    value_model, _ = LOADERS[args.bridge](path, dtype, [mcompat.attach_value_head])
    for name, parameter in value_model.named_parameters():
        if name.endswith("value_weight"):
            parameter.data.zero_()  # a random head would drown the first advantages in noise
    actor, critic = Learner(policy, args.lr, dtype), Learner(value_model, args.lr, dtype)
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    rollout = ENGINES[args.engine](path, dtype, tokenizer, args.length)

    torch.manual_seed(parallel_state.get_data_parallel_rank())  # the ranks of one replica sample the same replies
    console = Console(quiet=torch.distributed.get_rank() != 0, highlight=False)
    for step in track(range(args.steps), "PPO", console=console):
        sync_weights(policy, bridge, rollout.engine)
        check_agreement(policy, rollout.engine, tokenizer(PROMPTS).input_ids)
        sequences, images, old_log_probs = rollout.sample(args.batch)
        rewards = [rewards_of(reply, tokenizer) for _, reply in sequences]
        gap = train(actor, critic, PackedBatch(sequences, images), rewards, old_log_probs, args.epochs)
        if not gap < tolerance:
            raise SystemExit(f"the sampled tokens' log-probabilities are {gap:.1e} away from Megatron's")
        mean = torch.cat(rewards).mean() / torch.distributed.get_world_size()
        torch.distributed.all_reduce(mean)
        curve = "#" * round(30 * mean.item())
        console.print(f"step {step:3}  log-prob gap {gap:.1e}  reward {mean.item():.3f} [green]{curve}")
    console.print(repr(tokenizer.decode(torch.cat(sequences[0]))), markup=False)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
