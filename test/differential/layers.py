"""Random layers in int8 and bfloat16, and how far each may be from its original."""

import random

import torch
from torch import nn

from support.rewriting import without_methods

# Of an output's error, in deviations of the sum of its usual terms: the most, and the typical.
BOUNDS = {"int8": (0.1, 0.022), "bfloat16": (0.02, 0.004)}
# Each makes `x`, whose last axis has the depth, from `a` [batch, 5, depth] and `user` [1, depth].
INPUTS = [
    "a[:, 0]",
    "a",
    "a.relu()",
    "a.transpose(1, 2).contiguous().transpose(1, 2)",
    "torch.cat([user[:, :SPLIT].expand(a.size(0), -1), a[:, 1, SPLIT:]], 1)",
    "torch.cat([a[:, :1, :SPLIT].expand(-1, 5, -1), a[:, :, SPLIT:]], 2)",
]
PRODUCTS = [
    "torch.nn.functional.linear(x, self.weight, self.bias)",
    "x @ self.weight.t() + self.bias",
    "torch.tensordot(x, self.weight, [[-1], [1]])",
]
# None makes an error larger.
ENDINGS = ["y", "y.relu()", "y.masked_fill(x[..., :1] > 0, 0.0)", "y - y.relu() * 0.5"]


def sizes(rng, count, spread):
    return (torch.randn(count) * rng.choice([0, 0, spread])).exp()


class Layer:
    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.precision = rng.choice(list(BOUNDS))
        self.depth = rng.choice([96, 97, 128, 191, 260, 515])
        width = rng.choice([64, 65, 72, 100, 136])
        # With equal weights and inputs, all levels are at their largest.
        self.is_flat = rng.random() < 0.2
        self.columns = sizes(rng, self.depth, 5)
        weight = torch.randn(width, 1 if self.is_flat else self.depth).expand(-1, self.depth)
        self.weight = weight * sizes(rng, width, 3)[:, None] / self.columns
        self.large = rng.sample(range(self.depth), rng.choice([1, 2, 13]))
        # Outputs that do not read the large inputs show what those do to the others.
        self.weight[: width // 2, self.large] = 0
        self.bias = (self.weight * self.columns).norm(dim=1) * torch.randn(width)
        self.input = rng.choice(INPUTS).replace("SPLIT", str(rng.choice([8, 48, 60])))
        self.source = (
            f"def forward(self, a, user):\n  x = {self.input}\n"
            f"  y = {rng.choice(PRODUCTS)}\n  return {rng.choice(ENDINGS)}\n"
        )

    def compile(self):
        model = nn.Module()
        model.register_buffer("weight", self.weight.clone())
        model.register_buffer("bias", self.bias.clone())
        model = without_methods(model.eval())
        model.define(self.source)
        return model

    def request(self, batch):
        draw = torch.ones if self.is_flat else torch.randn
        return draw(batch, 5, self.depth) * self.columns, draw(1, self.depth) * self.columns

    def unlike(self, request):
        """Some columns become as large as raw counts, or as timestamps."""
        a, user = request[0].clone(), request[1]
        a[:, :, self.large] *= 10 ** (4 + 5 * torch.rand(len(self.large)))
        return a, user

    def inputs_of(self, request):
        return eval(self.input, {"torch": torch, "a": request[0], "user": request[1]}).double()

    def assert_within_bound(self, answer, expected, request, usual):
        given, weight = self.inputs_of(request), self.weight.double().t()
        # A tiny input that was made large may still be no outlier, and is rounded with the rest.
        x = torch.where(given.abs() <= 32 * self.columns, given, self.inputs_of(usual))
        deviation = (x.square() @ weight.square()).sqrt() + (x @ weight).abs()
        rounding = 1e-5 * (given.abs() @ weight.abs() + self.bias.abs())
        errors = ((answer - expected).abs() - rounding).clamp_min(0) / (deviation + 1e-30)
        most, typical = BOUNDS[self.precision]
        assert errors.max() <= most, f"an error of {errors.max():.3g} in {self.precision}"
        assert errors.square().mean().sqrt() <= typical, f"errors of {errors.std():.3g}"
