"""Writes TorchScript that mixes the fusable patterns with what endangers them."""

import random
from contextlib import contextmanager

from differential.patterns import Patterns


class Program(Patterns):
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lines = []
        self.depth = 0
        self.names = 0
        # What is in scope: matrices of a batch of rows with their widths, and lists of them.
        self.matrices = [('r["a"]', 6), ('r["b"]', 4)]
        self.lengths = ['r["l0"]', 'r["l1"]']
        self.lists = []
        self.boxes = [("given", 6)] if self.chance(0.5) else []
        self.write("out: List[Tensor] = []")
        self.statements(self.rng.randint(3, 5))
        self.write(f"return out + [{self.matrices[-1][0]}]")

    @property
    def body(self):
        return "\n".join(self.lines) + "\n"

    def write(self, line):
        self.lines.append("  " * self.depth + line)

    def let(self, expression):
        self.names += 1
        self.write(f"x{self.names} = {expression}")
        return f"x{self.names}"

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def matrix(self):
        return self.rng.choice(self.matrices[-3:] if self.chance(0.6) else self.matrices)

    def offer(self, expression, width):
        """Names a matrix for later statements, and perhaps returns it too."""
        name = self.let(expression)
        self.matrices.append((name, width))
        if self.chance(0.4):
            self.write(f"out.append({name}{self.pick('', ' * 2', '.clone()')})")
        return name

    def maybe_disturb(self):
        """Called in the middle of a pattern."""
        if self.chance(0.2):
            self.pick(self.write_in_place, self.write_in_place, self.change_state)()

    @contextmanager
    def block(self, header):
        self.write(header)
        scope = [list(each) for each in (self.matrices, self.lengths, self.lists, self.boxes)]
        self.depth += 1
        yield
        self.depth -= 1
        self.matrices, self.lengths, self.lists, self.boxes = scope

    def statements(self, count):
        patterns = [
            self.scans,
            self.regroup,
            self.regroup,
            self.permute_pooled,
            self.regroup_by_keys,
            self.lookups,
            self.packed_lookups,
            self.embeddings,
            self.permute_jagged,
            self.ranges,
            self.regroup_by_keys,
            self.regroup_by_keys,
            self.embeddings,
            self.dict_reads,
            self.quantized_lookups,
            self.quantized_lookups,
        ]
        hazards = [
            self.write_in_place,
            self.change_state,
            self.containers,
            self.containers,
            self.objects,
            self.objects,
            self.count_calls,
            self.repeat,
            self.measure,
            self.discard,
            self.weights,
            self.weights,
            self.write_through_alias,
            self.pick(self.autocast, self.modes, self.fork),
        ]
        control = (
            [self.branch, self.branch, self.loop, self.loop, self.leave, self.profile]
            if self.depth < 3
            else []
        )
        for _ in range(count):
            self.pick(*patterns, *hazards, *control)()

    # The hazards.

    def write_in_place(self):
        name, _ = self.matrix()
        # Lengths only shrink, and so still fit their ids.
        self.write(
            self.pick(
                f"{name}.add_(1)",
                f"{name}[:, :1].neg_()",
                f"{name}.contiguous().mul_(2)",
                f"{name}.float().zero_()",
                f"{self.pick(*self.lengths[-3:])}.clamp_max_(1)",
                'r["l0"].clamp_max_(1)',
                'r["lpacked"].clamp_max_(1)',
                'r["v0"].remainder_(3)',
                'r["vpacked"].remainder_(3)',
                'r["id"].remainder_(2)',
                'r["ranges"].clamp_max_(1)',
            )
        )

    def change_state(self):
        self.write(
            self.pick(
                "self.calls += 1",
                "self.total.add_(1)",
                "self.history.append(self.calls)",
                "self.table4[1].add_(1)",
                f"self.kept = ({self.matrix()[0]} > 0).sum() + self.kept.sum()",
                "self.kept = self.head",
                "self.kept.mul_(2)",
            )
        )
        self.write("out.append(self.head + self.kept.sum() + self.calls + len(self.history))")

    def of_weights(self):
        """Four numbers that depend on no request."""
        return self.pick(
            "self.items[0]",
            "self.items.abs().sum(0)",
            "(self.items * self.scale).t()[:, 1]",
            "self.some_items.contiguous()[1] * 3",
            "torch.cat([self.items, self.table4]).cumsum(0)[-1]",
            "self.items[self.order.long()].sum(0)",
            "self.table4[1] * float(self.items[1, 0])",
            "self.table4[int(self.order[0])] + self.items.size(0)",
            "self.items[self.items[:, 0] > 0].sum(0)",
        )

    def weights(self):
        self.offer(f'r["b"] * {self.let(self.of_weights())}', 4)

    def write_through_alias(self):
        before = self.let(self.of_weights())
        alias = self.pick(
            "self.items.view(-1)",
            "self.items.data",
            "self.some_items",
            "torch.atleast_2d(self.items)",
            "self.items.type_as(self.table4)",
            "torch.empty([0]).set_(self.table4)",
            "[self.items, self.table4][n % 2]",
            before,
        )
        self.write(self.pick(f"{alias}.neg_()", f"{alias}.neg_()", "self.kept = self.items[0]"))
        self.write(f"out.append({before} + {self.of_weights()})")

    def autocast(self):
        with self.block('with torch.autocast("cpu", dtype=torch.bfloat16):'):
            rows = self.pick("self.items", 'r["b"].float()')
            self.write(f"out.append(torch.mm({rows}, self.items.t()))")
        self.write(f"out.append(torch.mm({rows}, self.items.t()))")

    def modes(self):
        name, width = self.matrix()
        self.offer(f"self.{self.pick('resting', 'learning')}({name})", width)

    def fork(self):
        subject = self.pick(self.matrix()[0], "self.items", "self.items * 2")
        call = f"torch.jit.fork({self.pick('summed', 'negated')}, {subject})"
        self.write(f"out.append(torch.jit.wait({call}) + 1)")
        self.weights()

    def count_calls(self):
        self.write(f"out.append(torch.tensor([self.counter.{self.pick('increment', 'get')}()]))")

    def repeat(self):
        name, width = self.matrix()
        expression = self.pick(f"{name} * 3", f"{name}.abs()")
        first = self.let(expression)
        self.write(self.pick(f"{first}.add_(1)", f"{name}.add_(1)", "pass"))
        self.offer(f"({expression}) + {first}", width)
        total = self.let("torch.zeros([1])")
        self.write(f"out.append({total}.add_(({name} > 0).sum()))")
        if self.chance(0.3):
            fresh = self.let(f"{name} + 1")
            self.write(
                f"out.append(torch.tensor([{fresh}.dim(), {fresh}.unsqueeze_(0).dim(), {fresh}.dim()]))"
            )

    def bound(self, name):
        rows = f"{name}.size(0)"
        return self.pick(
            "", "1", "-1", "n", "n - 2", "-n", f"{rows} // 2", f"{rows} - 2", f"-{rows}"
        )

    def measure(self):
        """The sizes of views, which the specializer works out instead of asking."""
        name = first = self.pick(self.matrix()[0], self.pick(*self.lengths))
        for _ in range(self.pick(1, 2, 3)):
            window = f"[{self.bound(name)}:{self.bound(name)}]"
            others = [
                ".reshape(-1)",
                ".repeat(n, 1)",
                ".chunk(2)[-1]",
                ".unsqueeze(0)[0]",
            ]
            name = self.let(name + self.pick(window, window, *others))
        size = self.pick("numel()", "size(0)", "size(-1)", "dim()")
        test = f"{name}.{size} {self.pick('==', '>', '<')} {self.pick(f'{first}.{size}', '0', '2')}"
        self.write(f"out.append({name} if {test} else -{name})")

    def discard(self):
        """A value that only its container keeps alive, and that some requests cannot give."""
        name, width = self.matrix()
        unread = self.pick(
            f"{name}[1]",
            f"{name}.narrow(1, 0, {width})",
            f"{name}.view(-1)",
            f"torch.cat([{name}, {self.matrix()[0]}], 1)",
            'r["u"]',
        )
        self.offer(f"{self.let(f'[{name}, {unread}]')}[0]", width)

    def containers(self):
        name, width = self.matrix()
        if not self.lists or self.chance(0.3):
            self.lists.append((self.let(f"[{name}, {name} + 1]"), width))
        items, width = self.pick(*self.lists)
        alias = self.let(self.pick(items, f"{items}.copy()", f"{items}[:]", f"{{1: {items}}}[1]"))
        self.write(
            self.pick(
                f"{alias}.append({items}[0] * 2)",
                f"{alias}[0] = {items}[-1]",
                f"{alias}.reverse()",
                f"{alias}.insert(1, {alias}.pop())",
                f'r["b"] = r["b"] * len({alias})',
                'r["extra"] = r["a"]',
            )
        )
        self.offer(f"{items}[{self.pick('0', '-1', 'n % 2')}] * len({items})", width)

    def objects(self):
        if not self.boxes or self.chance(0.3):
            name, width = self.matrix()
            self.boxes.append((self.let(f"Box({name})"), width))
        box, width = self.pick(*self.boxes)
        for _ in range(self.pick(1, 2)):
            self.write(
                self.pick(
                    f"{box}.doubled()",
                    f"{box}.widths.append(n)",
                    f"{box}.widths = [n, 3]",
                    f"{box}.values = {box}.values + 1",
                    f"{box}.cached = None",
                    f"{box}.widths = {self.pick(*self.boxes)[0]}.widths",
                    f"{box}.keys = keys[0]",
                    f"{box}.keys.reverse()",
                    f"[{box}, {self.pick(*self.boxes)[0]}][n % 2].widths = [7]",
                )
            )
        self.offer(f"{box}.doubled() + sum({box}.widths) + ord({box}.keys[0])", width)

    # Control flow.

    def condition(self):
        name, width = self.matrix()
        return self.pick(
            f"bool({name}.sum() > 0)",
            f"bool({name}.sum() > 0)",
            f"{name}.size(0) > 2",
            f"{name}.numel() == 0",
            f"{name}.dim() != 2",
            f"{name}.size(1) != {width}",
            f"{name}.dtype == torch.float16",
            '"extra" in r',
            "n > 2",
            'keys[0][0] == "q"',
            "self.calls % 2 == 1",
            'r["l0"].dtype in [torch.int32, torch.int64]',
            f"{name}.is_cuda",
        )

    def branch(self):
        name, width = self.matrix()
        merged = self.let(f"[{name}]")
        other = self.let(merged)
        for header in (f"if {self.condition()}:", "else:"):
            with self.block(header):
                self.statements(self.rng.randint(0, 2))
                self.write(
                    self.pick(
                        f"{merged} = [{name} + 1]",
                        f"{other} = {merged} = [{name} * 2]",
                        f"{merged}[0] = -{name}",
                        f"{merged}, {other} = [{name} - 1], [{name} - 2]",
                        "pass",
                    )
                )
        self.write(f"{other}[0] = {other}[0] * 3")
        self.offer(f"{merged}[0]", width)

    def loop(self):
        name, width = self.matrix()
        carried = self.let(name)
        trips = self.pick("2", "3", "n", "n", f"{name}.size(0) % 3")
        left = self.let(trips) if self.chance(0.25) else None
        with self.block(f"while {left} > 0:" if left else f"for _ in range({trips}):"):
            if left:
                self.write(f"{left} -= 1")
            steps = self.rng.sample([f"{name}.numel()", "n * 2", "(n + 3)", "6 // n"], 2)
            self.write(f"{carried} = {carried} + {steps[0]} + {steps[1]}")
            self.statements(self.rng.randint(0, 1))
            if self.chance(0.2):
                with self.block(f"if {self.condition()}:"):
                    self.write(self.pick("break", "continue"))
        self.offer(carried, width)

    def leave(self):
        with self.block(f"if {self.condition()}:"):
            self.write(self.pick("return out", 'raise ValueError("refused")'))

    def profile(self):
        with self.block('with record_function("glue"):'):
            self.write(f"out.append({self.matrix()[0]} + 1)")
            self.pick(self.regroup, self.scans, self.change_state)()
