"""Writes small rankers: lookups, histories, repeats and dense layers at odd widths, with near misses."""

import random
import textwrap
from typing import Dict, List  # noqa: F401, UP035 - the programs' annotations

import torch

from differential.ranker_requests import ROWS, Sizes
from support.rewriting import from_source

WIDTHS = (1, 2, 3, 7, 8, 16, 17, 33, 70)
FBGEMM = "torch.ops.fbgemm"
ATTEND = "torch.nn.functional.scaled_dot_product_attention"


class Ranker:
    """Each value is a name and its last size. A matrix has a row for each item."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.lines, self.weights = ["out: List[Tensor] = []"], {}
        self.sizes, self.fixes_steps = Sizes.draw(self.rng), self.chance(0.25)
        self.widths, self.mixes_rows = [self.sizes.dense], False
        self.matrices = [('r["x"]', self.sizes.dense)]
        makers = [self.fields, self.bags, self.history, self.history, self.user, self.interact]
        for _ in range(self.rng.randint(1, 3)):
            self.matrices.append(self.pick(*makers)())
            self.matrices.append(self.layers(*self.joined()))
            if self.chance(0.25):
                self.near_miss()
        self.lines.append(f"return out + [{self.matrices[-1][0]}]")

    def may_leave_for(self, reason):
        """A sample of one or two rows can hide that a call mixes rows. Where the program fixes a
        length and the history has another, bags reach across rows, and torch's attention still
        answers if its keys are empty."""
        misfits = (
            "in aten::embedding_bag, it moves elements",
            "in aten::scaled_dot_product_attention, its operands have different rows",
        )
        return (self.mixes_rows and reason.endswith("it mixes the rows of the batch")) or (
            self.fixes_steps and reason.startswith(misfits)
        )

    @property
    def source(self):
        body = textwrap.indent("\n".join(self.lines), "  ")
        return f"def forward(self, r: Dict[str, Tensor], n: int) -> List[Tensor]:\n{body}\n"

    def compile(self):
        return from_source(self.source, self.weights)

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def width(self, *choices):
        common = self.sizes.common
        self.widths.append(common if common and self.chance(0.7) else self.pick(*choices))
        return self.widths[-1]

    def steps_of(self, history):
        """The padded length, as the program spells it."""
        return str(self.sizes.steps) if self.fixes_steps else f"{history}.size(1)"

    def let(self, expression, is_tensor=True):
        name = f"x{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        if self.chance(0.04) and is_tensor:
            self.lines.append(f"out.append({name})")
        return name

    def weight(self, *shape, scale=1.0, least=None):
        values = torch.randn(shape, generator=self.generator) * scale
        name = f"w{len(self.weights)}"
        self.weights[name] = values if least is None else values.abs() + least
        return f"self.{name}"

    def look_up(self, ids, width):
        padding = self.pick("", ", 0")
        return self.let(f"torch.embedding({self.weight(ROWS, width)}, {ids}{padding})")

    def joined(self):
        pieces = [self.matrices[-1], *self.rng.choices(self.matrices, k=self.pick(0, 1, 2))]
        self.rng.shuffle(pieces)
        names = ", ".join(name for name, _ in pieces)
        return self.let(f"torch.cat([{names}], {self.pick(1, -1)})"), sum(w for _, w in pieces)

    # Dense steps, along the last dimension of any rank.

    def linear(self, x, width, outputs=None):
        outputs = outputs or self.width(*WIDTHS, 150)
        scale, bias = width**-0.5, self.weight(outputs)
        if self.chance(0.2):
            return self.let(f"{x} @ {self.weight(width, outputs, scale=scale)} + {bias}"), outputs
        matrix = self.weight(outputs, width, scale=scale)
        return self.let(
            f"torch.nn.functional.linear({x}, {matrix}, {self.pick(bias, None)})"
        ), outputs

    def normalize(self, x, width, rank):
        gains = f"{self.weight(width)}, {self.weight(width)}"
        if width > 3 and self.chance(0.3):
            return self.let(f"torch.layer_norm({x}, [{width}], {gains})")
        statistics = (
            f"{self.weight(width)}, {self.weight(width, least=0.5)}, False, 0.1, 1e-5, True"
        )
        turn = ".transpose(1, 2)" if rank == 3 else ""
        gains = self.pick(gains, gains, "None, None")
        return self.let(f"torch.batch_norm({x}{turn}, {gains}, {statistics}){turn}")

    def activate(self, x, width):
        functional = "torch.nn.functional"
        return self.let(
            self.pick(
                f"{x}.relu()",
                f"{x}.relu()",
                f"({x} + 1).relu_()",
                f"({x} * 2).sub_({self.weight(width)})",
                f"torch.prelu({x}, {self.weight(1)})",
                f"{x}.sigmoid() * {x} + (1 - {x}.sigmoid()) * {self.weight(width)} * {x}",
                f"{x}.tanh()",
                f"{functional}.gelu({x}, approximate={self.pick('none', 'tanh')!r})",
                f"{functional}.{self.pick('silu', 'elu', 'softplus', 'leaky_relu')}({x})",
                f"{x}.clamp(-1, 0.5)",
                f"{x}.{self.pick('softmax', 'log_softmax')}(-1)",
                f"{x} / ({x}.pow(2).sum(-1, keepdim=True) + 1).sqrt()",
                f"{x} - {x}.{self.pick('mean', 'amax', 'amin')}([-1], True)",
                f"{x} * {self.linear(x, width, 1)[0]}.tanh() + {x}",
            )
        )

    def layers(self, x, width, rank=2):
        for _ in range(self.pick(1, 1, 2)):
            x, width = self.linear(x, width)
            if self.chance(0.4):
                x = self.normalize(x, width, rank)
            x = self.activate(x, width)
        return x, width

    # Each of these makes a matrix.

    def stacked_fields(self, width):
        if self.chance(0.3):
            shifted = f'r["ids"] % 5 + torch.arange({self.sizes.fields})'
            ids = self.pick('r["ids"]', 'r["floats"].long()', shifted)
            return self.look_up(ids, width), self.sizes.fields
        spellings = ['r["ids"][:, {0}]', 'r["floats"][:, {0}].long()', 'r["ids"].unbind(1)[{0}]']
        spellings += ['r["floats"][:, {0}:{0} + 1].int().squeeze(1)', 'r["id"].long()']
        count = self.sizes.common or self.pick(2, 3, 9)
        rows = [
            self.look_up(self.pick(*spellings).format(i % self.sizes.fields), width)
            for i in range(count)
        ]
        if self.chance(0.5):
            return self.let(f"torch.stack([{', '.join(rows)}], 1)"), count
        return self.let(
            f"torch.cat([{', '.join(f'{each}.unsqueeze(1)' for each in rows)}], 1)"
        ), count

    def fields(self):
        width = self.width(*WIDTHS)
        x, count = self.stacked_fields(width)
        return self.pick(
            (f"{x}.flatten(1)", count * width),
            (f"{x}.transpose(1, 2).reshape(-1, {count * width})", count * width),
            (f"{x}.{self.pick('sum', 'mean', 'amax')}(1)", width),
            (f"{x}.sum(2)", count),
            (f"({x}.sum(1).pow(2) - ({x} * {x}).sum(1)) / {count}", width),
        )

    def interact(self):
        width = self.width(3, 8, 16, 17)
        x, count = self.stacked_fields(width)
        pairs = [self.rng.choices(range(count), k=4) for _ in range(2)]
        left, right = (f"torch.tensor({each})" for each in pairs)
        dots = self.let(f"torch.bmm({x}, {x}.transpose(1, 2)) / {width}")
        gate = self.linear('r["x"]', self.sizes.dense, count)[0]
        return self.pick(
            (f"{dots}[:, {left}, {right}]", 4),
            (f"({x}[:, {left}] * {x}[:, {right}]).sum(2)", 4),
            (f"({dots}.softmax(-1) @ {x}).flatten(1)", count * width),
            (f"({gate}.softmax(1).unsqueeze(1) @ {x}).squeeze(1)", width),
            (f'torch.einsum("bf,bfd->bd", [{gate}, {x}])', width),
        )

    def bags(self):
        width, mode = self.width(*WIDTHS), self.pick(0, 1, 2)
        if self.chance(0.4):
            rows, kind = self.look_up('r["values"]', width), self.pick("sum", "sum", "max")
            return (
                f'torch.segment_reduce({rows}, "{kind}", lengths=r["lengths"]).clamp_min(-9)',
                width,
            )
        offsets = f'{FBGEMM}.asynchronous_exclusive_cumsum(r["lengths"])'
        steps = self.steps_of('r["past"]')
        bags = self.pick(
            f'r["values"], {offsets}',
            f'r["past"].reshape(-1), torch.arange(0, r["past"].numel(), {steps})',
        )
        call = f"{self.weight(ROWS, width)}, {bags}, False, {mode}, False, None, False"
        return f"torch.embedding_bag({call}, {self.pick(None, 0)})[0]", width

    def repeat(self, x, rank=2):
        ones, keeps = ", 1" * (rank - 1), ", -1" * (rank - 1)
        count = self.pick("n", 'r["x"].size(0)')
        return self.let(
            self.pick(
                f"{x}.tile([{count}{ones}])",
                f"{x}.repeat([{count}{ones}])",
                f"{x}.expand([{count}{keeps}])",
                f"{x}.repeat_interleave({count}, 0)",
            )
        )

    def user(self):
        width = self.width(16)
        x, width = self.pick(
            ('r["user"]', self.sizes.dense), (self.look_up('r["user_id"]', width), width)
        )
        x = self.repeat(x)
        if self.chance(0.15):
            x = self.let(f"{x}.contiguous()")
            self.lines.append(f"{x}[:1].mul_(2)")
        return self.layers(x, width) if self.chance(0.5) else (x, width)

    def jagged_clicks(self, width):
        owner = self.pick("", "", "user_")
        values, lengths = f'r["{owner}values"]', f'r["{owner}lengths"]'
        if owner and self.chance(0.5):
            owner, values, lengths = "", f"{values}.tile([n])", self.let(f"{lengths}.tile([n])")
        steps = self.let(
            self.pick(f"int({lengths}.max().item())", str(self.sizes.steps), "4"), is_tensor=False
        )
        offsets = f"{FBGEMM}.asynchronous_complete_cumsum({lengths})"
        rows, padding = self.look_up(values, width), self.pick(0.0, 0.0, 0.5)
        clicks = self.let(
            f"{FBGEMM}.jagged_to_padded_dense({rows}, [{offsets}], [{steps}], {padding})"
        )
        if owner:
            clicks, lengths = self.repeat(clicks, 3), self.repeat(lengths, 1)
        return clicks, self.within(steps, lengths)

    def within(self, steps, lengths):
        positions, lengths = f"torch.arange({steps})", f"{lengths}.unsqueeze(1)"
        return self.pick(
            f"({positions} < {lengths})",
            f"({lengths} >= {positions})",
            f"(~({positions} >= {lengths}))",
        )

    def padded_clicks(self, width):
        ids = self.pick('r["past"]', 'r["past"].flip(1)', 'r["junk"]')
        mask = self.pick(f"({ids} != 0)", self.within(self.steps_of(ids), 'r["lengths"]'))
        clicks = self.look_up(ids, width)
        if self.chance(0.15):
            positions = f"{self.weight(70, width)}[:{self.steps_of(ids)}]"
            clicks = self.let(f"{clicks} + {positions}")
        return clicks, mask

    def float_clicks(self, width):
        mask = self.within(self.steps_of('r["events"]'), 'r["lengths"]')
        if width == self.sizes.dense:
            return 'r["events"]', mask
        return self.linear('r["events"]', self.sizes.dense, width)[0], mask

    def views(self, width):
        """A second history, whose length is its own."""
        return self.look_up('r["views"]', width), '(r["views"] != 0)'

    def reshaped_clicks(self, clicks, mask, width):
        """Slices and joins along the history."""
        if self.chance(0.5):
            part = self.pick("1:", ":-1", ":3", "-2:", "::2")
            return self.let(f"{clicks}[:, {part}]"), f"{mask}[:, {part}]"
        if self.chance(0.5):
            more, shown = self.views(width)
        else:
            more = self.linear('r["x"]', self.sizes.dense, width)[0] + ".unsqueeze(1)"
            shown = '(r["id"] >= 0).unsqueeze(1)'
        return self.let(f"torch.cat([{clicks}, {more}], 1)"), f"torch.cat([{mask}, {shown}], 1)"

    def attended_clicks(self, clicks, mask, width):
        """Each click attends to its own history, or to the other."""
        keys, shown = self.views(width) if self.chance(0.3) else (clicks, mask)
        queries, shown = self.linear(clicks, width, width)[0], f"{shown}.unsqueeze(1)"
        scores = f"({queries} @ {keys}.transpose(1, 2) / {width})"
        return self.let(
            self.pick(
                f"{scores}.masked_fill(~{shown}, -1e9).softmax(-1) @ {keys}",
                f"{scores}.softmax(2) @ {keys} + {clicks}",
                f"{ATTEND}({queries}, {keys}, {keys}, {self.pick(shown, None)})",
                f"{ATTEND}({queries}, {keys}, {keys}, is_causal=True)",
            )
        )

    def history(self):
        width = self.width(3, 8, 16, 17)
        kinds = [self.jagged_clicks, self.padded_clicks] * 2 + [self.float_clicks, self.views]
        clicks, mask = self.pick(*kinds)(width)
        if self.chance(0.15):
            clicks, mask = self.reshaped_clicks(clicks, mask, width)
        mask = self.let(mask)
        if self.chance(0.15):
            clicks = self.attended_clicks(clicks, mask, width)
        if self.chance(0.3):
            weights = self.let(f"{mask}.float()")
            return self.pick(
                f"{clicks}.sum(1)",
                f"({clicks} * {weights}.unsqueeze(2)).mean(1)",
                f"torch.bmm({weights}.unsqueeze(1), {clicks}).squeeze(1) / ({mask}.sum(1, True) + 1)",
            ), width
        item = self.linear('r["x"]', self.sizes.dense, width)[0]
        if self.chance(0.15):
            shown = self.pick(f"{mask}.unsqueeze(1)", None)
            return f"{ATTEND}({item}.unsqueeze(1), {clicks}, {clicks}, {shown}).squeeze(1)", width
        item = self.let(f"{item}.unsqueeze(1).expand(-1, {clicks}.size(1), -1)")
        parts = [item, clicks, f"{item} - {clicks}", f"{clicks} - {item}", f"{item} * {clicks}"]
        parts = self.rng.sample(parts, self.rng.randint(2, 5))
        x = self.let(f"torch.cat([{', '.join(parts)}], -1)")
        scores = self.linear(*self.layers(x, width * len(parts), 3), 1)[0]
        scores = self.let(f"{scores}.squeeze(2)")
        shares = self.pick(
            f"torch.where({mask}, {scores}, torch.full_like({scores}, -1e9)).softmax(1)",
            f"{scores}.masked_fill(~{mask}, -1e9).softmax(-1)",
            f"{scores}.masked_fill({mask}, 0.0)",
            f"({scores} * {mask})",
            f"(torch.where({mask}, {scores}, 0.0) + {scores})",
        )
        return self.pick(
            f"({shares}.unsqueeze(1) @ {clicks}).squeeze(1)",
            f"({shares}.unsqueeze(2) * {clicks}).sum(1)",
        ), width

    def near_miss(self):
        """A call that mixes rows, or a write that something can see."""
        x, width = self.matrices[-1]
        if self.chance(0.3):
            view = self.let(f"{x}[:, :1]")
            self.lines.append(self.pick(f"{view}.neg_()", f"{x}.relu_()", 'r["x"].neg_()'))
            self.lines.append(f"out.append({view} + 1)")
            return
        self.mixes_rows = True
        mixed = self.pick(
            f"{x} - {x}.mean(0)",
            f"{x}.softmax(0)",
            f"{x}.t().reshape(-1, {width})",
            f"{x}.reshape({width}, -1).t()",
            f"{x} + {x}[:1]",
            f"{x}.flip(0)",
            f"({x} @ {x}.t()).tanh() @ {x} / {x}.size(0)",
            f"torch.cat([{x}[1:], {x}[:1]])",
            f"({x}.t() * 2).view(-1, {width})",
        )
        self.matrices.append(self.layers(self.let(mixed), width))
