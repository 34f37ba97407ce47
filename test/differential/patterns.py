"""The statements of a random program that a pass should fuse. programs.py has the rest."""

from itertools import accumulate

FBGEMM = "torch.ops.fbgemm"


class Patterns:
    def cast(self, name):
        return self.pick(
            name, f"{name}.long()", f"{name}.to(torch.int32)", f"{name}.to(torch.int64, copy=True)"
        )

    def scan(self, lengths, complete=None):
        x = self.let(self.cast(lengths))
        if self.chance(0.3):
            self.lengths.append(x)
        self.maybe_disturb()
        full = [
            f"{FBGEMM}.asynchronous_complete_cumsum({x})",
            f"torch.ops.fb.lengths_to_offsets({x}, True)",
            f"torch.cat([{x}.new_zeros([1]), {x}.cumsum(0)])",
            f"torch.constant_pad_nd({x}.cumsum(0).int(), [1, 0])",
        ]
        starts = [
            f"{FBGEMM}.asynchronous_exclusive_cumsum({x})",
            f"{x}.cumsum(0) - {x}",
            f"torch.ops.fb.lengths_to_offsets({x}, False)",
        ]
        others = [
            f"{FBGEMM}.asynchronous_inclusive_cumsum({x})",
            f"torch.cat([{x}.new_zeros([1]), {x}.cumsum(0)[:-1]])",
        ]
        choices = full + starts + others if complete is None else full if complete else starts
        return self.let(self.cast(f"({self.pick(*choices)})"))

    def scans(self):
        for _ in range(self.rng.randint(1, 3)):
            self.write(f"out.append({self.scan(self.pick(*self.lengths))})")

    def cut(self, width):
        marks = sorted(self.rng.sample(range(1, width), min(width - 1, self.rng.randint(1, 2))))
        return [end - start for start, end in zip([0, *marks], [*marks, width], strict=True)]

    def pieces(self):
        name, width = self.matrix()
        start = self.rng.randrange(width)
        end = self.rng.randint(start + 1, width)
        if self.chance(0.1):
            rows = f"{name}.size(0)"
            return [
                (self.let(self.pick(f'r["u"].tile({rows}, 1)', f'r["u"].expand({rows}, -1)')), 3)
            ]
        if self.chance(0.5):
            widths = self.cut(width)
            parts = self.let(f"{name}.split({widths}, {self.pick(1, -1)})")
            return [(f"{parts}[{i}]", each) for i, each in enumerate(widths)]
        window = self.pick(f"{name}[:, {start}:{end}]", f"{name}.narrow(1, {start}, {end - start})")
        return [
            (self.let(window + self.pick("", "", ".half()", ".float()")), end - start),
            (name, width),
        ]

    def split_or_offer(self, expression, width):
        if self.chance(0.5):
            self.offer(expression + self.pick("", "", ".half()"), width)
            return
        widths = self.cut(width)
        parts = self.let(f"{expression}.split({widths}, 1)")
        for i, each in enumerate(widths):
            self.offer(f"{parts}[{i}]", each)

    def cat(self, pieces):
        self.maybe_disturb()
        joined = ", ".join(name for name, _ in pieces)
        self.split_or_offer(f"torch.cat([{joined}], 1)", sum(width for _, width in pieces))

    def regroup(self):
        pieces = self.pieces() + (self.pieces() if self.chance(0.7) else [])
        for _ in range(self.pick(1, 1, 2)):
            self.cat(
                pieces if self.chance(0.3) else self.rng.choices(pieces, k=self.rng.randint(1, 4))
            )

    def permute_pooled(self):
        (first, left), (second, right) = self.matrix(), self.matrix()
        joined = self.let(f"torch.cat([{first}, {second}], 1)")
        widths = self.cut(left + right)
        duplicates = self.chance(0.3)
        order = (
            self.rng.choices(range(len(widths)), k=3)
            if duplicates
            else self.rng.sample(range(len(widths)), len(widths))
        )
        tables = f"torch.tensor({[0, *accumulate(widths)]}), torch.tensor({order})"
        self.maybe_disturb()
        op = "permute_duplicate_pooled_embs" if duplicates else "permute_pooled_embs"
        self.split_or_offer(
            f"{FBGEMM}.{op}({joined}, {tables}, {tables})", sum(widths[i] for i in order)
        )

    def regroup_by_keys(self):
        keys = self.pick("keys", "keys", "keys", '[["p", "q"], ["s"]]')
        parts = self.let(
            f'{FBGEMM}.regroup_keyed_tensor([r["a"], r["b"]], {keys}, [[3, 3], [4]], [["s", "p"], ["q", "p"]])'
        )
        self.offer(f"{parts}[0]", 7)
        self.offer(f"{parts}[1]", 6)

    def bag(self, ids, offsets, last, weights="None"):
        width = 4 if weights != "None" else self.pick(3, 4)
        mode = 0 if weights != "None" else self.pick(0, 0, 0, 1, 1, 2)
        call = f"torch.embedding_bag(self.table{width}, {ids}, {offsets}, False, {mode}, False, {weights}, {last})[0]"
        return self.let(call + self.pick("", ".float()")), width

    def lookups(self):
        features = []
        for key in self.pick("01", "10", "001"):
            last = self.chance(0.5)
            weights = 'r["w0"]' if key == "0" and self.chance(0.3) else "None"
            features.append(
                self.bag(f'r["v{key}"]', self.scan(f'r["l{key}"]', last), last, weights)
            )
        self.cat(features + (self.pieces() if self.chance(0.3) else []))

    def packed_lookups(self):
        lengths = self.let('r["lpacked"].view(3, r["lpacked"].numel() // 3)')
        sums = self.let(f"torch.jit.annotate(List[int], {lengths}.sum([1]).tolist())")
        sizes = self.pick(
            sums, sums, f'[{sums}[0], {sums}[1], len(r["vpacked"]) - sum({sums}[:2])]'
        )
        ids = self.let(f'r["vpacked"].split({sizes})')
        self.maybe_disturb()
        offsets = self.let(f"{FBGEMM}.asynchronous_complete_cumsum({lengths}).unbind()")
        keys = self.rng.choices(range(3), k=2)
        self.cat([self.bag(f"{ids}[{key}]", f"{offsets}[{key}]", True) for key in keys])

    def embeddings(self):
        rows = [
            (self.let(f'torch.embedding(self.table4, r["id"]{shift})'), 4) for shift in ("", " + 1")
        ]
        if self.chance(0.5):
            self.maybe_disturb()
            self.write(f"out.append(torch.stack([{rows[0][0]}, {rows[1][0]}], 1))")
        else:
            name, width = self.matrix()
            self.cat([(f"{name} * {name}", width), *rows])

    def permute_jagged(self):
        cats = (
            'torch.cat([r["l0"], r["l1"], r["l0"]]).long()',
            'torch.cat([r["v0"], r["v1"], r["v0"]])',
        )
        lengths, values = (
            self.let(each) for each in self.pick(('r["lpacked"]', 'r["vpacked"]'), cats)
        )
        sums = self.let(f"torch.jit.annotate(List[int], {lengths}.view(3, -1).sum([1]).tolist())")
        hint = self.pick("None", f"{sums}[2] * 2 + {sums}[0] + {sums}[1]")
        if hint == "None":
            self.maybe_disturb()
        result = self.let(
            f"{FBGEMM}.permute_2D_sparse_data(self.order, {lengths}.view(3, -1), {values}, None, {hint})"
        )
        flat = self.let(f"{result}[0].view(-1)")
        self.lengths.append(flat)
        self.write(f"out.extend([{result}[1], {self.scan(flat)}])")

    def ranges(self):
        clipped = self.let(f'torch.ops.fb.clip_ranges(r["ranges"], {self.pick("n", "1", "3")})')
        self.maybe_disturb()
        result = self.let(f'torch.ops.fb.gather_ranges(r["data"], {clipped})')
        lengths = self.let(f"{result}[1]")
        self.lengths.append(lengths)
        self.write(f"out.extend([{result}[0], {self.pick(self.cast, self.scan)(lengths)}])")

    def dict_reads(self):
        reads = [
            self.let(f'r["{key}"]') for key in self.rng.choices(["v0", "v1", "id", "data"], k=4)
        ]
        if self.chance(0.3):
            self.write('r["id"] = r["data"] + 1')
        self.write(f"out.append(torch.cat([{', '.join(reads)}]))")

    def quantized_bags(self):
        """Ids, some of them bad, and their lengths, for three keys."""
        joined = (
            'torch.cat([r["l0"], r["l1"], r["l0"]])',
            'torch.cat([r["v0"], r["v1"], r["v0"]])',
        )
        lengths, ids = (
            self.let(each) for each in self.pick(('r["lpacked"]', 'r["vpacked"]'), joined)
        )
        if self.chance(0.2):
            ids = self.let(f"{ids} {self.pick('+ 3', '* 2', '+ 1')}")
        if self.chance(0.3):
            order = "torch.tensor([2, 0, 0], dtype=torch.int32)"
            permuted = self.let(
                f"{FBGEMM}.permute_2D_sparse_data({order}, {lengths}.view(3, -1), {ids})"
            )
            lengths, ids = self.let(f"{permuted}[0].view(-1)"), self.let(f"{permuted}[1]")
        return ids, lengths

    def quantized_lookup(self, pooling):
        ids, lengths = self.quantized_bags()
        # FBGEMM repairs only a copy of offsets that have another dtype, then reads out of bounds.
        offsets = self.let(f"{FBGEMM}.asynchronous_complete_cumsum({lengths}).to({ids}.dtype)")
        weights = self.let(f"{ids} * 0.25") if self.chance(0.2) else "None"
        mode = self.pick(0, 1, 1, 1, 2)
        check = f"{FBGEMM}.bounds_check_indices(self.row_counts, {{}}, {offsets}, {mode}, self.warning, {weights})"
        self.maybe_disturb()
        self.write(check.format(ids))
        if self.chance(0.2):
            ids = self.let(
                f"{FBGEMM}.pruned_array_lookup({ids}, {offsets}, self.kept_rows, self.kept_starts)"
            )
            self.write(check.format(ids))
        self.maybe_disturb()
        layout = "self.rows, self.rows[:0], self.places, self.starts, self.row_types, self.columns, 12, 0, 4, 4, 4, 0"
        bags = f"{ids}, {offsets}, {pooling}, {weights}, {self.pick(0, 0, 1)}"
        result = self.let(
            f"{FBGEMM}.int_nbit_split_embedding_codegen_lookup_function({layout}, {bags})"
        )
        if self.chance(0.2):
            self.write(f"out.append({self.pick(ids, offsets, 'self.warning')} + 0)")
        return result

    def quantized_lookups(self):
        if self.chance(0.2):
            self.write(f"out.append({self.quantized_lookup(2)})")
            return
        pooled = [(self.quantized_lookup(self.pick(0, 1)), 12) for _ in range(self.pick(1, 1, 2))]
        self.cat(pooled + (self.pieces() if self.chance(0.5) else []))
        self.write("out.append(self.warning + 0)")
