"""Random models that attend or recur along a history, and requests that make skipping wrong."""

import random

import torch
from torch import nn

from support.rewriting import without_methods

ITEMS, LONGEST = 150, 40
FILLS = ("float('-inf')", "-1e9", "-10000.0", "-3.4e38", "-300.0")


class Sequencer:
    """Its forward takes a dict of ids, lengths, a mask, features and times, and returns a list."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.weights, self.lines = {}, []
        self.heads, self.depth = rng.choice([(1, 16), (2, 8), (2, 16), (3, 5), (1, 7)])
        self.width = self.heads * self.depth
        self.pads_left = rng.random() < 0.4
        self.has_features = rng.random() < 0.3
        # torch's fused attention hides some NaNs, and -10000 rounds the scores that it is added to.
        self.keeps_nan, self.tolerance = True, 5e-5
        self.embed()
        for _ in range(rng.choice([0, 1, 1, 1, 2, 2])):
            rng.choice([self.attend, self.attend, self.attend, self.recur])()
        self.summarize()
        self.score() if rng.random() < 0.3 else self.add("return [u]")
        # Attention with no softmax cubes its input, and twice that would overflow.
        self.huge = 3e3 if self.source.count("silu") < 2 else 10

    @property
    def source(self):
        body = "".join(f"  {line}\n" for line in self.lines)
        return f"def forward(self, r: Dict[str, Tensor]) -> List[Tensor]:\n{body}"

    def compile(self):
        holder = nn.Module().eval()
        for name, weight in self.weights.items():
            setattr(holder, name, nn.Parameter(weight.clone(), requires_grad=False))
        module = without_methods(holder)
        module.define(self.source)
        return module

    def add(self, *lines):
        self.lines += lines

    def pick(self, *choices):
        return self.rng.choice(choices)

    def maybe(self, share=0.5):
        return self.rng.random() < share

    def weight(self, *shape, scale=None, name=None):
        name = name or f"w{len(self.weights)}"
        self.weights[name] = torch.randn(shape, generator=self.generator) * (
            scale or shape[-1] ** -0.5
        )
        return f"self.{name}"

    def layer(self, text, inputs=None, outputs=None):
        outputs = outputs or self.width
        weights = self.weight(outputs, inputs or self.width)
        return f"torch.ops.aten.linear({text}, {weights}, {self.weight(outputs)})"

    def normalized(self, text):
        scale = self.weight(self.width, scale=0.7)
        return f"torch.layer_norm({text}, [{self.width}], {scale}, {self.weight(self.width)})"

    def embed(self):
        self.add("ids, lengths = r['ids'], r['lengths']", "B, T = ids.size(0), ids.size(1)")
        by_length = "torch.arange(T)" + (
            " >= T - lengths[:, None]" if self.pads_left else " < lengths[:, None]"
        )
        self.add("real = " + self.pick("ids != 0", "ids > 0", by_length, "r['mask'] != 0"))
        self.add(
            f"x = torch.embedding({self.weight(ITEMS, self.width, scale=1, name='items')}, ids)"
        )
        if self.maybe(0.7):
            places = self.pick("torch.arange(T)", "torch.arange(T - 1, -1, -1)")
            table = self.weight(LONGEST, self.width, scale=1, name="places")
            self.add(f"x = x + torch.embedding({table}, {places})")
        if self.has_features:
            self.add("x = x + r['features']")
        self.add(f"x = {self.pick('x', self.normalized('x'), self.layer('x') + '.tanh()')}")

    def visible(self):
        """Text for bools that broadcast to [B, heads, T, T], or None."""
        causal = self.pick(
            None,
            "torch.ones([T, T]).tril() != 0",
            "torch.ones([T, T]).triu(1) == 0",
            "torch.arange(T)[:, None] >= torch.arange(T)",
            # Near misses: one key more, and the keys after the query.
            "torch.ones([T, T]).tril(1) != 0",
            "torch.arange(T)[:, None] <= torch.arange(T)",
        )
        keys = self.pick(
            None,
            "real[:, None, None, :]",
            "real[:, None, None, :]",
            "real[:, None, None, :] & real[:, None, :, None]",
            "real[:, None, :, None]",
        )
        return " & ".join(f"({each})" for each in (causal, keys) if each) or None

    def attend(self):
        split = f".view(B, T, {self.heads}, {self.depth}).transpose(1, 2)"
        self.add(*(f"{name} = {self.layer('x')}{split}" for name in "qkv"))
        visible, kind = self.visible(), self.pick("fused", "softmax", "softmax", "silu")
        if kind == "fused":
            self.keeps_nan = False
            mask = f"attn_mask=({visible}).expand(B, 1, T, T)" if visible else "is_causal=True"
            self.add(f"y = torch.ops.aten.scaled_dot_product_attention(q, k, v, {mask})")
        else:
            self.add(f"s = q @ k.transpose(2, 3) * {self.depth**-0.5}")
            self.bias_scores()
            self.softmax(visible) if kind == "softmax" else self.silu(visible)
            self.add("y = " + self.pick("s @ v", "torch.einsum('bhij,bhjd->bhid', [s, v])"))
        self.add(f"x = x + {self.layer(f'y.transpose(1, 2).reshape(B, T, {self.width})')}")
        if self.maybe(0.7):
            self.add(f"x = {self.normalized('x')}")
        if self.maybe():
            self.add(
                f"x = x + {self.layer('torch.ops.aten.gelu(' + self.layer('x', None, 24) + ')', 24)}"
            )

    def bias_scores(self):
        if self.maybe(0.2):
            gaps = "(r['times'][:, :, None] - r['times'][:, None, :]).abs().clamp(0, 11)"
            self.add(f"s = s + {self.weight(12, scale=1)}[{gaps}].unsqueeze(1)")
        if self.maybe(0.15):
            self.add("s = s - 0.1 * (torch.arange(T)[:, None] - torch.arange(T)).abs()")

    def hide(self, scores, visible):
        fill = self.pick(*FILLS)
        adds = self.maybe() and fill != "-3.4e38"
        if adds and fill in ("-10000.0", "-300.0"):
            self.tolerance = 3e-3
        if not adds:
            return f"{scores}.masked_fill(~({visible}), {fill})"
        return f"({scores} + torch.where({visible}, 0.0, {fill}))"

    def softmax(self, visible):
        self.add(f"s = {self.hide('s', visible) if visible else 's'}.softmax(-1)")
        if self.maybe(0.15):
            self.add(f"s = s * real[:, None, {self.pick(':, None', 'None, :')}]")

    def silu(self, visible):
        self.add("s = torch.ops.aten.silu(s) / 8.0" + (f" * ({visible})" if visible else ""))

    def recur(self):
        kind, layers, directions = self.pick("gru", "lstm"), self.pick(1, 1, 2), self.pick(1, 1, 2)
        hidden, has_biases = self.pick(5, 16, 19), self.maybe(0.8)
        gates, weights = hidden * (3 if kind == "gru" else 4), []
        for index in range(layers * directions):
            inputs = self.width if index < directions else hidden * directions
            weights += [self.weight(gates, inputs), self.weight(gates, hidden)]
            weights += [self.weight(gates) for _ in range(2 * has_biases)]
        self.add(f"h = torch.zeros([{layers * directions}, B, {hidden}]) + {self.pick(0.0, 0.3)}")
        start = "h" if kind == "gru" else "[h, h * 0.5]"
        rest = f"[{', '.join(weights)}], {has_biases}, {layers}, 0.0, False, {directions == 2}"
        self.add(f"y = torch.{kind}(x, {start}, {rest}, True)[0]")
        self.add(f"x = {self.layer('y', hidden * directions)}")

    def summarize(self):
        last = self.pick("(lengths - 1).clamp(0)", "(real.sum(1) - 1).clamp(0)", "lengths - 1")
        gathered = f"x.gather(1, ({last}).view(-1, 1, 1).expand(-1, -1, {self.width})).squeeze(1)"
        at_length, at_end = self.pick(gathered, f"x[torch.arange(B), {last}]"), "x[:, -1]"
        scores = self.layer("x", None, 1) + ".squeeze(2)"
        right = (
            at_end if self.pads_left else at_length,
            at_end if self.pads_left else at_length,
            "(x * real.unsqueeze(2)).sum(1)",
            "x.masked_fill(~real.unsqueeze(2), -5.0).amax(1)",
            f"({self.hide(scores, 'real')}.softmax(1).unsqueeze(1) @ x).squeeze(1)",
        )
        # These read positions that may be hidden.
        near = (
            at_length,
            at_end,
            "x[:, 0]",
            "x.mean(1)",
            "x[:, -2:].sum(1)",
            "(x * ~real.unsqueeze(2)).sum(1)",
        )
        parts = [
            self.pick(*(right if self.maybe(0.8) else near)) for _ in range(self.pick(1, 1, 2))
        ]
        self.add("u = " + " + ".join(parts))

    def score(self):
        interests = self.maybe(0.3)
        if interests:
            self.add(f"u = {self.layer('u', None, 3 * self.width)}.view(B, 3, {self.width})")
        unit = "self.items / self.items.norm(2, [1], True).clamp_min(1e-12)"
        self.add(f"s = u @ ({self.pick('self.items', 'self.items', unit)}).t()")
        steps = [f"s + {self.weight(ITEMS, scale=1)}", "s / 0.3", "s * -2.0", "s.amax(1)"][
            : 3 + interests
        ]
        for step in self.rng.sample(steps, len(steps)):
            if step == "s.amax(1)" or self.maybe(0.4):
                self.add(f"s = {step}")
        if self.maybe(0.4):
            self.add(f"s = s.scatter(1, ids, {self.pick(*FILLS[:2])})")
        self.add(f"best, which = s.topk({self.pick(1, 7, 60)})", "return [best, which]")

    def request(self, rng, batch, steps, oddity=None):
        lengths = torch.randint(1, steps + 1, (batch,))
        if oddity == "empty":
            lengths[rng.randrange(batch)] = 0
        real = torch.arange(steps) < lengths[:, None]
        real = real.flip(1) if self.pads_left else real
        if oddity == "holes":
            real = real & (torch.rand(batch, steps) < 0.7)
        ids = torch.randint(1, rng.choice([3, ITEMS]), (batch, steps))
        ids = ids if oddity == "ids in the padding" else ids * real
        features = torch.randn(batch, steps, self.width) * real.unsqueeze(2)
        place = rng.randrange(batch), rng.choice([0, steps - 1, rng.randrange(steps)])
        if oddity == "bad id":
            ids[place] = ITEMS
        elif oddity in ("NaN", "huge"):
            features[place] = torch.nan if oddity == "NaN" else torch.randn(self.width) * self.huge
        times = torch.randint(5, (batch, steps)).cumsum(1)
        return (
            {
                "ids": ids,
                "lengths": lengths,
                "mask": real.float(),
                "features": features,
                "times": times,
            },
        )

    def requests(self, rng):
        oddities = ["empty", "holes", "ids in the padding", "bad id"]
        oddities += ["huge", *["NaN"] * self.keeps_nan] * self.has_features
        sizes = [(1, 9), (3, 1), (5, 2), (11, 17), (2, LONGEST), (4, 30)]
        kinds = [None] * 3 + rng.sample(oddities, 4)
        return [self.request(rng, *rng.choice(sizes), kind) for kind in kinds]

    def spoiled_row(self, rng):
        """A row that mostly padding reads, and what it becomes."""
        name = rng.choice([each for each in ("items", "places") if each in self.weights])
        row = 0 if name == "items" else rng.choice([0, 8, 16])
        return name, row, rng.choice([self.huge, *[torch.nan] * self.keeps_nan])
