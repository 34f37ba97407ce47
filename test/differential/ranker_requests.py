"""The sizes of a random ranker, and its samples and requests."""

from dataclasses import dataclass

import torch

ROWS = 20


@dataclass(frozen=True)
class Request:
    arguments: tuple
    # Why the request may leave the steps although the original answers it.
    excuse: str = ""


@dataclass(frozen=True)
class Sizes:
    fields: int = 5
    dense: int = 11
    steps: int = 9
    # If set, the fields, steps and dense columns are as many, and so are most widths and batches.
    common: int | None = None

    @staticmethod
    def draw(rng):
        size = rng.choice([2, 3, 8, 16])
        return Sizes(size, size, size, size) if rng.random() < 0.3 else Sizes()

    def arguments(self, batch, steps=None, views=4, ints=torch.int64, shortest=0, longest=None):
        """`steps` and `views` are the padded lengths of two histories."""
        steps = self.steps if steps is None else steps
        longest = steps + 2 if longest is None else longest
        lengths = torch.randint(shortest, longest + 1, (batch,))
        own = torch.randint(shortest, longest + 1, (1,))
        is_real = torch.arange(steps) < lengths[:, None]
        integers = {
            "id": torch.randint(ROWS, (batch,)),
            "ids": torch.randint(ROWS, (batch, self.fields)),
            "lengths": lengths,
            "values": torch.randint(ROWS, (int(lengths.sum()),)),
            "past": torch.randint(1, ROWS, (batch, steps)) * is_real,
            "junk": torch.randint(3, (batch, steps)),
            "views": torch.randint(1, ROWS, (batch, views))
            * (torch.arange(views) < torch.randint(views + 1, (batch, 1))),
            "user_id": torch.randint(ROWS, (1,)),
            "user_lengths": own,
            "user_values": torch.randint(ROWS, (int(own),)),
        }
        floats = {
            "x": torch.randn(batch, self.dense),
            "user": torch.randn(1, self.dense),
            "floats": torch.rand(batch, self.fields) * (ROWS + 0.5) - 0.9,
            "events": torch.randn(batch, steps, self.dense) * is_real[:, :, None],
        }
        return {name: each.to(ints) for name, each in integers.items()} | floats, batch


def draw_samples(rng, ranker):
    sizes = ranker.sizes
    batches = rng.choice([(3,), (1, 6), (1,)])
    if sizes.common and rng.random() < 0.7:
        batches = rng.choice([(sizes.common,), (sizes.common, 5)])
    lengths = [(sizes.steps, sizes.common or 4)]
    lengths.append(lengths[0] if ranker.fixes_steps or rng.random() < 0.3 else (6, 7))
    return [
        sizes.arguments(batch, steps, views, shortest=1)
        for batch, (steps, views) in zip(batches, lengths, strict=False)
    ]


def draw_requests(rng, ranker):
    """Four usual requests, then six odd ones."""
    sizes = ranker.sizes

    def other_lengths(batch):
        """A length may be 0 or 1, or equal the batch, the fields or a width."""
        lengths = [0, 1, 2, 12, min(batch, 30), sizes.fields, min(rng.choice(ranker.widths), 70)]
        steps = sizes.steps if ranker.fixes_steps else rng.choice(lengths)
        return Request(sizes.arguments(batch, steps, rng.choice([*lengths, steps])))

    same = sizes.common or sizes.steps
    usual = [other_lengths(2), other_lengths(1), other_lengths(rng.choice([23, 61, 130]))]
    return [*usual, Request(sizes.arguments(same, same, same)), *odd_requests(rng, ranker)]


def spoil(value):
    """Changes one element, which in a long history lies past the padded size."""

    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


def odd_requests(rng, ranker):
    sizes = ranker.sizes
    # torch's attention gives zeros for a NaN query in some of its kernels, and NaN in others.
    odd_float = 9.0 if "scaled_dot_product_attention" in ranker.source else float("nan")

    def plain(*arguments, **named):
        return Request(sizes.arguments(*arguments, **named))

    def changed(names, change, excuse=""):
        (request, count), name = sizes.arguments(5, shortest=1), rng.choice(names.split())
        return Request((request | {name: change(request[name])}, count), excuse)

    ids = "id ids floats values past views user_id user_values"
    uneven = "its tensors disagree on the batch"
    makers = [
        lambda: plain(0),
        lambda: plain(3, ints=torch.int32),
        lambda: plain(4, longest=0),
        lambda: plain(4, longest=1),
        lambda: plain(rng.choice([1, 4]), 0, rng.choice([0, 3]), longest=0),
        lambda: plain(rng.choice([1, 4]), 1, rng.choice([1, 3]), longest=1),
        lambda: plain(3, shortest=sizes.steps, longest=sizes.steps),
        lambda: plain(3, longest=300),
        lambda: changed(ids, spoil(ROWS)),
        lambda: changed(ids, spoil(-1)),
        lambda: changed("x user floats events", spoil(odd_float)),
        lambda: changed(
            "x ids past events", lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)
        ),
        lambda: changed("x id ids past", lambda x: x[:1], uneven),
        lambda: changed("x id ids past", lambda x: x[:3], uneven),
        lambda: changed("user", lambda x: x.repeat(5, 1), uneven),
        lambda: changed("x", torch.Tensor.double, "it has doubles"),
        lambda: Request((sizes.arguments(4)[0], 3), uneven),
    ]
    return [make() for make in rng.sample(makers, 6)]
