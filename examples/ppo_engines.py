"""The PPO example's rollout engines.

`sample` gives each sequence as (prompt, reply), the model's keywords for their pictures, and the engine's
log-probabilities of all reply tokens.
"""

import local_engines
import torch
from megatron.core import parallel_state
from ppo_batch import log_probs
from ppo_prompts import make_prompts, prompt_rows, sees
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

LONGEST_PROMPT = 32


class Rollout:
    def __init__(self, path, dtype, tokenizer, length):
        self.tokenizer, self.length, self.config = tokenizer, length, AutoConfig.from_pretrained(path)
        if sees(self.config) and not isinstance(self, Transformers):
            raise SystemExit("this example gives pictures only to --engine transformers")
        self.engine = self.start(path, dtype)

    def sample(self, count):
        prompts = prompt_rows(self.tokenizer, count)
        replies, scores = zip(*self.generate(prompts), strict=True)
        pairs = zip(prompts, replies, strict=True)
        sequences = [(torch.tensor(prompt).cuda(), torch.tensor(reply).cuda()) for prompt, reply in pairs]
        return sequences, {}, torch.tensor([score for row in scores for score in row]).cuda()


class Transformers(Rollout):
    """Every rank has a whole model."""

    def start(self, path, dtype):
        kind = AutoModelForImageTextToText if sees(self.config) else AutoModelForCausalLM
        return kind.from_pretrained(path).to(dtype).cuda().eval()

    @torch.no_grad()
    def sample(self, count):
        prompts, images = make_prompts(self.engine, self.tokenizer, count)
        end = self.tokenizer.eos_token_id
        plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        stop = {"max_new_tokens": self.length, "eos_token_id": end, "pad_token_id": self.tokenizer.pad_token_id}
        output = self.engine.generate(**prompts, **plain, **stop, output_logits=True, return_dict_in_generate=True)
        replies = output.sequences[:, prompts["input_ids"].shape[1] :]
        live = (replies == end).cumsum(1) - (replies == end).long() == 0
        rows = zip(prompts["input_ids"], prompts["attention_mask"].bool(), replies, live, strict=True)
        sequences = [(prompt[real], reply[kept]) for prompt, real, reply, kept in rows]
        return sequences, images, log_probs(torch.stack(output.logits, 1)[live], replies[live])


class VLLM(Rollout):
    """It lives in Megatron's processes, and is split among them as the actor is."""

    def start(self, path, dtype):
        splits = parallel_state.get_tensor_model_parallel_world_size()
        return local_engines.vllm(path, dtype, LONGEST_PROMPT + self.length, tensor_parallel_size=splits)

    def generate(self, prompts):
        from vllm import SamplingParams

        shared = {"max_tokens": self.length, "logprobs": 0, "stop_token_ids": [self.tokenizer.eos_token_id]}
        settings = [SamplingParams(seed=seed, **shared) for seed in torch.randint(2**31, [len(prompts)]).tolist()]
        for request in self.engine.generate([{"prompt_token_ids": row} for row in prompts], settings, use_tqdm=False):
            [reply] = request.outputs
            yield (
                reply.token_ids,
                [row[token].logprob for token, row in zip(reply.token_ids, reply.logprobs, strict=True)],
            )


class SGLang(Rollout):
    """It has processes of its own. The first rank of each replica drives one, and the others' `engine` is None."""

    def start(self, path, dtype):
        self.group, seed = parallel_state.get_tensor_and_context_parallel_group(), torch.distributed.get_rank()
        is_first = self.group.rank() == 0
        return local_engines.sglang(path, dtype, LONGEST_PROMPT + self.length, random_seed=seed) if is_first else None

    def generate(self, prompts):
        replies = [None] * len(prompts)
        if self.engine:
            settings = {"max_new_tokens": self.length, "stop_token_ids": [self.tokenizer.eos_token_id]}
            results = self.engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)
            replies = [result["meta_info"]["output_token_logprobs"] for result in results]
        torch.distributed.broadcast_object_list(replies, group=self.group, group_src=0)
        return [([token for _, token, _ in reply], [score for score, *_ in reply]) for reply in replies]


ENGINES = {"transformers": Transformers, "vllm": VLLM, "sglang": SGLang}
