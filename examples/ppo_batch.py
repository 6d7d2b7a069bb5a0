"""Pack the PPO example's sequences for Megatron, and share them out among the context-parallel ranks."""

import torch
import torch.distributed.nn.functional
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.utils.rnn import pad_sequence


def own_positions(length, rank, ranks):
    """A rank holds one early and one late piece of each sequence, which is padded to split evenly."""
    splits = parallel_state.get_tensor_model_parallel_world_size()  # sequence parallelism splits it again
    if ranks == 1:
        return torch.arange(length + -length % splits)
    pieces = torch.arange(length + -length % (2 * ranks * splits)).chunk(2 * ranks)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


class PackedBatch:
    """`sequences` are (prompt, reply) pairs. `images` are the model's keywords for the pictures in them, if any."""

    def __init__(self, sequences, images):
        self.group = parallel_state.get_context_parallel_group()
        device, ranks = sequences[0][0].device, self.group.size()
        own = [own_positions(len(prompt) + len(reply), self.group.rank(), ranks) for prompt, reply in sequences]
        sizes = [len(positions) * ranks for positions in own]
        bounds = torch.tensor([0, *sizes], device=device).cumsum(0, dtype=torch.int32)
        rows = pad_sequence([torch.cat(sequence) for sequence in sequences], batch_first=True)
        rows = torch.nn.functional.pad(rows, (0, max(sizes) - rows.shape[1]))
        row = torch.arange(len(rows)).repeat_interleave(torch.tensor([len(each) for each in own])).to(device)
        position = torch.cat(own).to(device)

        prompts, replies = torch.tensor([[len(part) for part in pair] for pair in sequences], device=device).T
        offset = position + 1 - prompts[row]  # in its reply, of the token that each position predicts
        self.predicts = (offset >= 0) & (offset < replies[row])
        self.places = ((replies.cumsum(0) - replies)[row] + offset)[self.predicts]
        self.replies = torch.cat([reply for _, reply in sequences])

        if images:  # Qwen3-VL takes padded rows, and packs them itself once the pictures are in
            real = torch.arange(rows.shape[1], device=device) < (prompts + replies)[:, None]
            self.inputs = {"input_ids": rows, "attention_mask": real, **images}
        else:
            self.inputs = {"input_ids": rows[row, position][None], "position_ids": position[None]}
            self.inputs["attention_mask"] = None
        longest = {"max_seqlen_q": max(sizes), "max_seqlen_kv": max(sizes)}
        self.inputs["packed_seq_params"] = PackedSeqParams("thd", bounds, bounds, bounds, bounds, **longest)

    def _whole(self, part):
        """A number for every reply token, on every rank."""
        spread = part.new_zeros(len(self.replies)).index_put((self.places,), part)
        return torch.distributed.nn.functional.all_reduce(spread, group=self.group)

    def values(self, critic):
        return self._whole(critic(**self.inputs)[0, self.predicts, 0])

    def log_probs(self, actor):
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(actor(**self.inputs)[0, self.predicts])
        return self._whole(log_probs(logits, self.replies[self.places]))


def log_probs(logits, tokens):
    return logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
