"""Random models as production exports spell them: keyed features, quantized sequences, id maps."""

import random

import torch
from fbgemm_gpu.split_embedding_configs import SparseType

from support.quantized import quantized_tables
from support.rewriting import from_source

ROWS, LONGEST = 12, 6
SCAN = "torch.ops.fbgemm.asynchronous_complete_cumsum"
ROW_TYPES = [SparseType[name] for name in ("INT8", "INT8", "INT4", "INT2", "FP16", "FP32")]
# Each makes integers from the ids `x`. The last four are near misses, and stay torch's.
HASHES = [
    "x // 3",
    "torch.div(x - 7, 2, rounding_mode='trunc')",
    "torch.fmod(x - 5, 4)",
    "(x * 2654435761 + 11) % 2305843009213693951",
    "(x ^ (x >> 1)) & 1023",
    "(x << 29) | 5",
    "torch.bucketize(x, self.known)",
    "torch.bucketize(x * 0.5, self.edges, right=True)",
    "torch.searchsorted(self.slots, x, side='right')",
    "self.slots[x % ROWS]",
    "x // -3",
    "x % (x + 1).clamp_min(1)",
    "x >> (x & 1)",
    "torch.searchsorted(self.slots, x, sorter=self.slots.argsort())",
]
# These write `y`, whose shape and dtype are those of `x`.
MASKED_WRITES = [
    ["y[hit] = self.slots[place[hit]]", "y[~hit] = 3"],
    ["y[~hit] = 1", "y[hit] = self.slots[self.slots[place[hit]]]"],
    ["y = torch.full_like(x, 2)", "y[hit] = x[hit]"],
    # Near misses.
    ["y = torch.full_like(x, 2)", "y[hit] = place[hit.flip(0)]"],
    ["y = torch.full_like(x, 2)", "y.index_put_([hit], place[hit], True)"],
    ["y = torch.full_like(x, 2)", "kept = y[:]", "y[hit] = 5", "y = y + kept"],
    ["picked = place[hit]", "place.zero_()", "y[hit] = self.slots[picked]", "y[~hit] = 0"],
]


class Export:
    """Its forward takes ids and lengths for each feature, and returns a list."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.count = rng.choice([2, 3, 5])
        self.users = set(rng.sample(range(self.count), rng.choice([0, 0, 1, 2, self.count])))
        self.dtype = rng.choice([torch.int64, torch.int64, torch.int32])
        self.lines, self.columns, self.results = [], [], []
        self.weights = {
            "known": torch.arange(ROWS) * 2,
            "slots": torch.randperm(ROWS),
            "edges": torch.tensor([0.5, 1.0, 1.0, 4.2]),
            "table": torch.randn(ROWS, 8),
        }
        self.join()
        for branch in rng.choices([self.sequences, self.pooled, self.mapped], k=rng.choice([1, 3])):
            branch()
        width = sum(width for _, width in self.columns)
        self.add(f"joined = torch.cat([{', '.join(name for name, _ in self.columns)}], 1)")
        if self.maybe(0.2):
            self.add("joined = joined * torch.rand(joined.size()[:-1] + [1])")
        layers = [f"joined @ {self.weight(torch.randn(width, 9) / width)}" for _ in range(2)]
        self.add(f"return [{', '.join(layers + self.results)}]")

    @property
    def source(self):
        body = "".join(f"  {line}\n" for line in self.lines).replace("ROWS", str(ROWS))
        return f"def forward(self, r: Dict[str, Tensor]) -> List[Tensor]:\n{body}"

    def compile(self):
        return from_source(self.source, self.weights)

    def add(self, *lines):
        self.lines.extend(lines)

    def maybe(self, chance):
        return self.rng.random() < chance

    def weight(self, tensor):
        self.weights[name := f"w{len(self.weights)}"] = tensor
        return f"self.{name}"

    def column(self, expression, width):
        self.add(f"c{len(self.columns)} = {expression}")
        self.columns.append((f"c{len(self.columns)}", width))

    def join(self):
        self.add("n = int(r['items'].item())")
        for i in range(self.count):
            tile = ".tile([n])" * (i in self.users)
            self.add(f"v{i}, l{i} = r['v{i}']{tile}, r['l{i}']{tile}")
        self.add(f"values, lengths = {self.cat('v')}, {self.cat('l')}")
        if self.maybe(0.1):
            self.add(f"{self.rng.choice(['values', 'v0'])}.clamp_(max=7)")

    def cat(self, kind, order=None):
        return f"torch.cat([{', '.join(f'{kind}{i}' for i in order or range(self.count))}])"

    def pick_features(self):
        """Makes `ids` and `counts`, and returns which features they hold."""
        order = self.rng.choices(range(self.count), k=self.rng.randint(1, self.count))
        way = self.rng.choice(["cat", "permute", "permute", "slice"])
        order = list(range(len(order))) if way == "slice" else order
        size = " + ".join(f"v{i}.numel()" for i in order)
        if way == "cat":
            self.add(f"ids, counts = {self.cat('v', order)}, {self.cat('l', order)}")
        elif way == "slice":
            self.add(f"ids, counts = values[0:{size}], lengths[0:{len(order)} * l0.size(0)]")
        else:
            self.add(
                "grid, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data("
                f"{self.weight(torch.tensor(order).int())}, lengths.view({self.count}, -1), values)",
                "counts = grid.view(-1)",
            )
        return order

    def look_up(self, specs, pooling):
        """Makes `rows`."""
        tables = quantized_tables(specs, ROWS)
        self.add(*["ids = ids.int()"] * self.maybe(0.3), f"ends = {SCAN}(counts).to(ids.dtype)")
        if self.maybe(0.8):
            rows = self.weight(torch.full((len(specs),), self.rng.choice([ROWS, ROWS, ROWS - 1])))
            warning, mode = self.weight(torch.tensor([4])), self.rng.choice([0, 1, 1, 2])
            self.add(f"torch.ops.fbgemm.bounds_check_indices({rows}, ids, ends, {mode}, {warning})")
            self.results.append(f"{warning}.float()")
        names = "weights_host weights_uvm weights_placements weights_offsets weights_tys D_offsets"
        layout = ", ".join(self.weight(getattr(tables, name)) for name in names.split())
        self.add(
            f"rows = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function({layout}, "
            f"{tables.total_D}, {f'{specs[0][0]}, ' * 5}ids, ends, {pooling}, None, 0, "
            f"row_alignment={tables.row_alignment})"
        )

    def pooled(self):
        specs = [
            (self.rng.choice([8, 8, 24]), self.rng.choice(ROW_TYPES)) for _ in self.pick_features()
        ]
        self.look_up(specs, self.rng.choice([0, 0, 1]))
        self.column("rows", sum(width for width, _ in specs))

    def sequences(self):
        order, width = self.pick_features(), self.rng.choice([8, 16, 40])
        self.look_up([(width, self.rng.choice(ROW_TYPES)) for _ in order], 2)
        self.add(f"grid = counts.view({len(order)}, -1)", "each = grid.unbind(0)")
        sizes = f"[{', '.join(f'v{i}.numel()' for i in order)}]"
        totals = "torch.jit.annotate(List[int], grid.sum(1){}.tolist())"
        sizes = self.rng.choice([sizes, *[totals.format("")] * 3, totals.format(".clamp(1, 9999)")])
        self.add(f"parts = rows.split({sizes})")
        for i in range(len(order)):
            self.summarize(f"parts[{i}]", f"each[{i}]", width)

    def mapped(self):
        order = self.pick_features()
        self.add(f"x, own = ids[0:v{order[0]}.numel()], counts[0:l0.size(0)]")
        joins = self.maybe(0.3)
        for _ in range(self.rng.choice([1, 1, 2])):
            if self.maybe(0.6):
                self.add(f"x = {self.rng.choice(HASHES)}")
                continue
            self.add(
                "x = x.long()",
                "place = torch.searchsorted(self.known[:-1], x)",
                "hit = self.known[place] == x",
                "y = torch.empty_like(x)",
                *self.rng.choice(MASKED_WRITES + MASKED_WRITES[:1] * 3),
                "x = y",
            )
        if joins:
            totals = (
                "torch.jit.annotate(List[int], torch.cat([l0, own]).view(2, -1).sum(1).tolist())"
            )
            self.add(f"x = torch.cat([v0.to(x.dtype), x]).split({totals})[1]")
        self.summarize("torch.embedding(self.table, x % ROWS)", "own", 8)

    def summarize(self, rows, counts, width):
        if self.maybe(0.4):
            kind = self.rng.choice(["sum", "sum", "mean", "max"])
            pooled = f"torch.segment_reduce({rows}, {kind!r}, lengths={counts})"
            return self.column(f"{pooled}.nan_to_num(1.0, 2.0, 3.0)", width)
        longest = self.rng.choice([f"int({counts}.max().item())"] * 2 + ["4"])
        self.add(
            f"past = torch.ops.fbgemm.jagged_to_padded_dense({rows}, [{SCAN}({counts})], [{longest}], 0.0)",
            f"past = (past @ {self.weight(torch.randn(width, 5) / width)} + 0.5).tanh()",
        )
        if self.maybe(0.55):
            return self.rng.choice([self.resized, self.resized, self.attended, self.scored])(counts)
        if self.maybe(0.2):
            return self.column("past.sum(1)", 5)
        windows = self.rng.choice([[1, 2, 3], [3, 0, 1], [4], [1, 1, 1, 6]])
        rest = f"{sum(windows)} - past.size(1)"
        amounts = self.rng.choice([f"0, {rest}"] * 3 + [f"{rest}, 0"])
        kind = self.rng.choice(["sum", "sum", "sum", "mean", "max"])
        self.add(
            f"past = torch.nn.functional.pad(past, [0, 0, {amounts}], value={self.rng.choice([0.0, 0.0, 2.0])})",
            f"past = torch.segment_reduce(past.transpose(0, 1), {kind!r}, "
            f"lengths={self.weight(torch.tensor(windows))}).nan_to_num(1.0, 2.0, 3.0)",
        )
        return self.column("past.transpose(0, 1).flatten(1)", 5 * len(windows))

    def layer(self, text, inputs, outputs):
        weights = self.weight(torch.randn(outputs, inputs) * inputs**-0.5)
        bias = self.weight(torch.randn(outputs)) if self.maybe(0.7) else None
        return f"torch.ops.aten.linear({text}, {weights}, {bias})"

    def resized(self, counts):
        """As a capsule layer cuts off or fills up its input, between two layers."""
        size, filler = self.rng.choice([3, 5, 8]), self.rng.choice([0.0, 0.0, 1.5])
        # All but the first two keep the history from being resized, or the layers from being merged.
        between = ["", "", ".relu()", ".softmax(1)", " * past.sum(2, True)", " + torch.arange(24)"]
        rest = f"torch.full_like(past, {filler})[:, :1].tile([1, {size}, 1])[:, past.size(1):]"
        ways = [f"torch.cat([past[:, :{size}], {rest}], 1)"] * 2 + [
            f"torch.nn.functional.pad(past, [0, 0, 0, {size} - past.size(1)], value={filler})",
            f"torch.cat([{rest}, past[:, :{size}]], 1)",
        ]
        self.add(
            f"past = {self.layer('past', 5, 24)}{self.rng.choice(between)}",
            f"past = {self.rng.choice(ways)}",
            f"past = past * (torch.arange({size}) < {counts}.unsqueeze(1)).unsqueeze(2)",
            "b, t, _ = past.size()",
            f"past = {self.layer('past', 24, 6)}",
        )
        if self.maybe(0.5):
            self.add("past = past * torch.rand([b, t, 1])")
        self.column(self.rng.choice(["past.sum(1)", "past.amax(1)", "past[:, -1]"]), 6)

    def attended(self, counts):
        """Self-attention in which padding may see nothing."""
        self.add(f"real = (torch.arange(past.size(1)) < {counts}.unsqueeze(1)).int()")
        self.add(*(f"{name} = {self.layer(self.layer('past', 5, 12), 12, 8)}" for name in "qkv"))
        visible = self.rng.choice(["real[:, None] * real[:, :, None]"] * 3 + ["real[:, :, None]"])
        fill = self.rng.choice(["float('-inf')"] * 3 + ["-1e9"])
        weights = f"(q @ k.transpose(1, 2)).masked_fill({visible} == 0, {fill}).softmax(2)"
        weights += self.rng.choice(["", "", "", " * real[:, :, None]", " + 0.25"])
        residual = self.rng.choice(["", "", " + q", " * q", ".maximum(q)"])
        self.add(f"past = {self.layer(f'({weights}) @ v', 8, 8)}{residual}")
        self.column(f"past.nan_to_num({self.rng.choice([0.0, 0.5])}).sum(1)", 8)

    def scored(self, counts):
        """Each click meets an item, as in DIN."""
        self.add(
            f"k = {self.layer('past', 5, 9)}.sigmoid()",
            f"q = ({counts}.unsqueeze(1) * {self.weight(torch.randn(9))}).tanh().unsqueeze(1).expand_as(k)",
        )
        parts = ["k", self.rng.choice(["q * k", "k * q", "k * k", "q * k.flip(2)"])]
        parts += self.rng.sample(["q", "q - k", "q * k"], self.rng.randint(0, 2))
        self.rng.shuffle(parts)
        joined = f"torch.cat([{', '.join(parts)}], 2)"
        width = 9 * len(parts)
        if self.maybe(0.3):
            mask = f"(torch.arange(k.size(1)) < {counts}.unsqueeze(1)).unsqueeze(2)"
            joined, width = f"torch.cat([q, q, {joined}, q, q], 2) * {mask}", width + 36
        self.add(f"past = {self.layer(joined, width, 19)}.relu()")
        if self.maybe(0.5):
            self.add(
                f"past = past.masked_fill((torch.arange(k.size(1)) >= {counts}.unsqueeze(1)).unsqueeze(2), 0.0)"
            )
        self.column("past.sum(1)", 19)

    def request(self, rng, batch, longest=LONGEST, oddity=None):
        request = {"items": torch.tensor(batch)}
        for i in range(self.count):
            lengths = torch.randint(longest + 1, (1 if i in self.users else batch,))
            lengths[0] = rng.randint(1, longest)
            request[f"l{i}"] = lengths.to(self.dtype)
            request[f"v{i}"] = torch.randint(ROWS - 1, (int(lengths.sum()),), dtype=self.dtype)
        ids, lengths = (f"{kind}{i}" for i in [rng.randrange(self.count)] for kind in "vl")
        if isinstance(oddity, int):
            request[ids][-1] = oddity if self.dtype == torch.int64 else min(oddity, 2**31 - 1)
        elif oddity == "too few":
            request[lengths][0] -= 1
        elif oddity == "strided":
            request |= {key: request[key].repeat_interleave(2)[::2] for key in (ids, lengths)}
        return (request,)

    def requests(self, rng):
        """The usual ones, and then some that the guard must look into."""
        oddities = rng.sample([-1, ROWS - 1, ROWS, 2**32 + 1, "too few", "strided"], 4)
        sizes = [(1, 1), (1, 5), (7, 1), (19, LONGEST), (3, 3), (4, 20)]
        usual = [self.request(rng, *each) for each in sizes]
        return usual, [self.request(rng, *rng.choice(sizes), each) for each in oddities]
