"""The step in plain torch and float64, with no Megatron.

The whole batch goes through the model at once. A cell's layout matters only where megatron-core 0.21 defines a term
over a micro-batch or over one rank's tokens; the oracle of `cell.unsplit()` shows whether that changes the step.
"""

import itertools
import math

import torch
from torch.nn import functional

from tests.sweep import problem
from tests.sweep.cells import LENGTH
from tests.sweep.problem import EXPERTS, GROUPS, HEADS, HIDDEN, TOP_K, VOCABULARY, WIDTH


class Model:
    def __init__(self, cell):
        self.cell, self.batch = cell, problem.global_batch(cell)
        self.weights, self.bias_steps, self.side_losses = {}, {}, []
        self.microbatches = problem.microbatches(cell)
        self.sequence = (self.batch.positions == 0).cumsum(1)
        self.total = self.batch.mask.sum()

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = problem.weight(name, shape).double().requires_grad_()
        return self.weights[name]

    def linear(self, name, x, size, bias=True):
        y = x @ self.weight(f"{name}.weight", size, x.shape[-1]).T
        return y + self.weight(f"{name}.bias", size) if bias and self.cell.has("biases") else y

    def norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight(f"{name}.weight", x.shape[-1])

    def rotate(self, x):
        half = x.shape[-1] // 2
        angles = self.batch.positions[..., None, None] / 10000 ** (torch.arange(half).double() / half)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def attention(self, name, x):
        size, share = HIDDEN // HEADS, HEADS // GROUPS
        mixed = self.linear(f"{name}.linear_qkv", x, (HEADS + 2 * GROUPS) * size).unflatten(-1, (GROUPS, -1, size))
        q, k, v = (part.expand(-1, -1, -1, share, -1).flatten(2, 3) for part in mixed.split([share, 1, 1], 3))
        if self.cell.has("qk-norm"):
            q, k = self.norm(f"{name}.q_layernorm", q), self.norm(f"{name}.k_layernorm", k)
        if not self.cell.has("learned-positions"):
            q, k = self.rotate(q), self.rotate(k)
        visible = (self.sequence[:, :, None] == self.sequence[:, None]).tril()[:, None]
        mixed = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), visible)
        return self.linear(f"{name}.linear_proj", mixed.transpose(1, 2).flatten(2), HIDDEN)

    def mlp(self, name, x):
        gate, up = self.linear(f"{name}.linear_fc1", x, 2 * WIDTH).chunk(2, -1)
        return self.linear(f"{name}.linear_fc2", functional.silu(gate) * up, HIDDEN)

    def shares(self):
        """The tokens that each rank's router sees at once."""
        for rows, cp_rank in itertools.product(self.microbatches.flatten(0, 1), range(self.cell.cp)):
            for share in problem.held(self.cell, self.batch, rows, cp_rank).chunk(self.cell.tp, 1):
                yield share.flatten()

    def route(self, name, logits, real):
        choice = scores = logits.sigmoid() if self.cell.has("expert-bias") else logits.softmax(-1)
        if self.cell.has("expert-bias"):
            choice = scores + problem.weight(f"{name}.expert_bias", [EXPERTS])
        if self.cell.has("expert-groups"):  # the better of two groups
            groups = choice.unflatten(-1, (2, -1))
            choice = groups.masked_fill(~_top(groups.sum(-1), 1)[..., None], -math.inf).flatten(-2)
        chosen = _top(choice, TOP_K)
        gates = scores * chosen.double()
        if self.cell.has("expert-bias") or not self.cell.has("expert-groups"):
            gates = gates / gates.sum(-1, keepdim=True)
        for share in self.shares() if self.cell.capacity else ():
            capacity = min(len(share), math.ceil(len(share) * TOP_K / EXPERTS * self.cell.capacity))
            chosen.view(-1, EXPERTS)[share] &= _top(gates.flatten(0, 1)[share].T, capacity).T
        if self.cell.has("expert-bias"):
            load = (chosen * real).sum((0, 1)).double()
            self.bias_steps[f"{name}.expert_bias"] = problem.BIAS_RATE * (load.mean() - load).sign()
        return gates * chosen

    def add_router_losses(self, logits, real):
        cell = self.cell
        scores = logits.sigmoid() if cell.has("expert-bias") else logits.exp()
        scores = scores / scores.sum(-1, keepdim=True) * real
        routes = (_top(scores, TOP_K) * real).double()

        def balance(rows, load, tokens):
            return problem.BALANCING * EXPERTS * (scores[rows].sum((0, 1)) * load).sum() / (TOP_K * tokens**2)

        for rank, index in itertools.product(range(cell.dp), range(cell.count)):
            rows = self.microbatches[rank, index]
            tokens, loss = real[rows].sum(), 0
            if cell.balancing == "aux_loss" or (cell.balancing == "seq_aux_loss" and cell.packing):
                loss = balance(rows, routes[rows].sum((0, 1)), tokens)
            elif cell.balancing == "seq_aux_loss":
                loss = sum(balance(row, routes[row].sum((0, 1)), LENGTH) for row in rows.split(1)) / len(rows)
            elif cell.balancing == "global_aux_loss":  # the load so far on all ranks, but this rank's scores alone
                load = routes[self.microbatches[:, : index + 1].flatten()].sum((0, 1)) / (index + 1)
                loss = balance(rows, load, real[self.microbatches[:, index]].sum())
            self.side_losses.append(loss * (tokens / self.total if cell.loss == "per-token" else 1 / self.splits))
        if cell.z_loss:
            squares, counted = (problem.Z_LOSS * logits.logsumexp(-1, True).square() * real).flatten(), real.flatten()
            means = [squares[share].sum() / counted[share].sum().clamp(min=1) for share in self.shares()]
            self.side_losses.append(squares.sum() / self.total if cell.loss == "per-token" else sum(means) / len(means))

    @property
    def splits(self):
        return self.cell.dp * self.cell.count

    def experts(self, name, x, real):
        logits = self.linear(f"{name}.router", x, EXPERTS, bias=False)
        self.add_router_losses(logits, real)
        gates = self.route(f"{name}.router", logits, real)
        y = sum(gates[..., [index]] * self.mlp(f"{name}.experts.{index}", x) for index in range(EXPERTS))
        if self.cell.has("shared-expert"):
            gate = (x @ self.weight(f"{name}.shared_experts.gate_weight", 1, HIDDEN).T).sigmoid()
            y = y + gate * self.mlp(f"{name}.shared_experts", x)
        return y

    def layer(self, name, x, real, sparse):
        x = x + self.attention(f"{name}.self_attention", self.norm(f"{name}.input_layernorm", x))
        y = self.norm(f"{name}.pre_mlp_layernorm", x)
        return x + (self.experts(f"{name}.mlp", y, real[..., None]) if sparse else self.mlp(f"{name}.mlp", y))

    def embed(self, tokens, positions):
        x = self.weight("embedding.word_embeddings.weight", VOCABULARY, HIDDEN)[tokens]
        if self.cell.has("learned-positions"):
            x = x + self.weight("embedding.position_embeddings.weight", LENGTH, HIDDEN)[positions]
        return x

    def token_losses(self, x, labels):
        if self.cell.value_head:
            return ((x @ self.weight("output_layer.value_weight", 1, HIDDEN)[0]) - labels / VOCABULARY).square()
        logits = self.linear("embedding.word_embeddings" if self.cell.tied else "output_layer", x, VOCABULARY, False)
        return functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")

    def predict_further(self, x):
        batch = self.batch
        has_next = (self.sequence == self.sequence.roll(-1, 1)) & (torch.arange(LENGTH) < LENGTH - 1)
        rolled = batch.tokens, batch.positions, batch.labels, batch.mask, ~batch.padding
        for depth in range(self.cell.mtp):
            name = f"mtp.layers.{depth}"
            tokens, positions, labels, mask, real = rolled = [each.roll(-1, 1) * has_next for each in rolled]
            pair = self.norm(f"{name}.enorm", self.embed(tokens, positions)), self.norm(f"{name}.hnorm", x)
            x = self.linear(f"{name}.eh_proj", torch.cat(pair, -1), HIDDEN, bias=False)
            real = real if self.cell.has("padding-mask") else ~batch.padding
            x = self.norm(f"{name}.final_layernorm", self.layer(f"{name}.layer", x, real, self.cell.moe))
            losses = self.token_losses(x, labels) * mask * problem.MTP / self.cell.mtp
            for rows in self.microbatches.flatten(0, 1):
                share = batch.mask[rows].sum() / self.total if self.cell.loss == "per-token" else 1 / self.splits
                self.side_losses.append(share * losses[rows].sum() / mask[rows].sum().clamp(min=1))

    def losses(self):
        """The loss to report, and the one to differentiate."""
        cell, batch = self.cell, self.batch
        x = self.embed(batch.tokens, batch.positions)
        for index in range(cell.layers):
            sparse = cell.moe and not (index < cell.layers // 2 and cell.has("dense-first"))
            x = self.layer(f"decoder.layers.{index}", x, ~batch.padding, sparse)
        x = self.norm("decoder.final_layernorm", x)
        self.predict_further(x)
        losses = self.token_losses(x, batch.labels) * batch.mask
        main = reported = losses.sum() / self.total
        if cell.loss == "three-values":
            pairs = itertools.product(self.microbatches.flatten(0, 1), range(cell.cp))
            parts = [problem.held(cell, batch, rows, cp_rank) for rows, cp_rank in pairs]
            main = sum(losses.take(part).sum() / batch.mask.take(part).sum().clamp(min=1) for part in parts)
            main = main / len(parts)
        return reported, main + sum(self.side_losses)


def _top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)


def step(cell):
    model = Model(cell)
    reported, objective = model.losses()
    gradients = dict(zip(model.weights, torch.autograd.grad(objective, list(model.weights.values())), strict=True))
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    scale = min(1, problem.CLIP / (norm + 1e-6)) if cell.clip else 1
    weights = {name: problem.weight(name, [EXPERTS]) + change for name, change in model.bias_steps.items()}
    for name, weight in model.weights.items():
        gradient, decay = scale * gradients[name], problem.DECAY * (weight.ndim > 1)
        weights[name] = (
            weight - problem.RATE * (decay * weight + gradient / (gradient.abs() + problem.EPSILON))
        ).detach()
    return {"loss": reported.item(), "norm": norm, "gradients": gradients, "weights": weights}
