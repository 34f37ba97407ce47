"""One row program serves each batch, length and layout, in bounded memory, or says why it did not."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, reloaded
from support.jagged_din import JaggedDin
from support.rewriting import as_module
from support.steps import assert_served_in_steps, fallbacks_counted, no_fallback
from tools.models.padded_din import PaddedDin

DINS = {"padded": PaddedDin, "jagged": JaggedDin, "one user": lambda: JaggedDin(one_user=True)}


def rewritten(model, samples):
    return reloaded(recfuse.optimize(torch.jit.script(model.eval()), samples))


def din(model):
    return model, rewritten(model, [model.request(8, 20), model.request(4, 50)])


class BesideHistory(nn.Module):
    """Each kind reads a size of 16 or 5 that is no history, next to a history."""

    kind: torch.jit.Final[str]

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, nn.Linear(4, 16)

    def forward(self, query: Tensor, keys: Tensor, history: Tensor):
        if self.kind == "attention":
            other = nn.functional.scaled_dot_product_attention(query, keys, keys).squeeze(1)
        elif self.kind == "mean":
            other = keys.mean(1) + query.mean(2)
        elif self.kind == "variance":
            other = keys.var(1) + query.std(2)
        elif self.kind == "size":
            other = keys.sum(1) / keys.size(1) + query.squeeze(1) / query.size(2)
        else:
            other = (keys.softmax(1) * query.softmax(2)).sum(1)
        return self.layer(history).relu().sum(1) + other

    def request(self, batch, steps):
        return torch.randn(batch, 1, 16), torch.randn(batch, 5, 16), torch.randn(batch, steps, 4)


@pytest.mark.parametrize("kind", ["attention", "mean", "variance", "size", "softmax"])
@pytest.mark.parametrize("samples", [[(3, 10), (4, 20)], [(16, 16)], [(5, 5)]], ids=str)
def test_sizes_are_not_one_axis_because_they_are_equal(kind, samples):
    model = BesideHistory(kind)
    fast = rewritten(model, [model.request(*sizes) for sizes in samples])
    for sizes in [(6, steps) for steps in range(34)] + [(4, 4), (5, 5), (16, 16), (16, 5), (5, 16)]:
        assert_served_in_steps(fast, model, model.request(*sizes))


def two_histories(self, clicks: Tensor, views: Tensor):
    return (clicks.tanh().mean(1) + views.softmax(1).amax(1)).relu()


def test_histories_that_were_equally_long_in_the_samples_may_differ():
    model = as_module(two_histories)
    fast = rewritten(model, [(torch.randn(n, n + 3, 8), torch.randn(n, n + 3, 8)) for n in (3, 4)])
    for clicks, views in ((6, 6), (6, 9), (9, 6), (1, 8), (8, 1), (8, 8)):
        assert_served_in_steps(fast, model, (torch.randn(8, clicks, 8), torch.randn(8, views, 8)))


@pytest.mark.parametrize("kind", DINS)
def test_each_of_hundreds_of_lengths_runs_in_the_steps(kind):
    model, fast = din(DINS[kind]())
    for steps in (torch.randperm(300) + 2).tolist():
        for batch in (1, 3):
            assert_served_in_steps(fast, model, model.request(batch, steps))


@pytest.mark.parametrize("kind", DINS)
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("batch", [1, 2, 9])
def test_history_of_no_step_or_one_runs_in_the_steps(kind, steps, batch):
    model, fast = din(DINS[kind]())
    # It must do so as the first request, and must not shape the program for later ones.
    for length in (steps, 7, steps):
        assert_served_in_steps(fast, model, model.request(batch, length))


@pytest.mark.parametrize("kind", ["padded", "one user"])
@pytest.mark.parametrize("steps", [0, 1, 7])
def test_empty_batch_runs_in_the_steps(kind, steps):
    model, fast = din(DINS[kind]())
    assert_served_in_steps(fast, model, model.request(0, steps))


@pytest.mark.parametrize("kind", DINS)
def test_history_of_300_000_runs_in_the_steps(kind):
    model, fast = din(DINS[kind]())
    assert_served_in_steps(fast, model, model.request(2, 300_000), tolerance=1e-4)


def any_width(self, x: Tensor):
    return (x * 2).tanh().softmax(-1) + x


def test_hundreds_of_signatures_do_not_keep_a_later_one_from_the_steps():
    model = as_module(any_width)
    fast = rewritten(model, [(torch.randn(3, 5),), (torch.randn(4, 9),)])
    # Each rank and width is a signature. The first come again, once they may have been evicted.
    for width in [*range(1, 301), 1, 2, 3]:
        for shape in ((3, width), (3, 2, width)):
            assert_served_in_steps(fast, model, (torch.randn(shape),))


def test_hundreds_of_refusals_do_not_keep_a_later_signature_from_the_steps():
    model = as_module(any_width)
    fast = rewritten(model, [(torch.randn(3, 5),), (torch.randn(4, 9),)])
    with fallbacks_counted() as reasons:
        for width in range(1, 301):
            fast(torch.randn(3, width).double())
    assert reasons.total() == 300
    for width in (11, 12):
        assert_served_in_steps(fast, model, (torch.randn(3, width),))


def test_strided_input_is_copied_at_most_once():
    model = PaddedDin(width=8, dense=400).eval()

    def sliced(batch, steps):
        x, *others = model.request(batch, steps)
        return x.repeat(1, 2)[:, :400], *others

    serve = recfuse.Predictor(torch.jit.script(model), [sliced(8, 20), sliced(4, 50)])
    request = sliced(2048, 9)
    with no_fallback():
        for steps in range(10, 210):
            serve(*sliced(4, steps))
        assert_equal(serve(*request), model(*request).detach(), rtol=1e-5, atol=1e-5)
        assert serve.allocations(*request)[1] < 1.5 * request[0].numel() * 4


VIEWS = {
    "columns of a store": lambda store: store.view(16, -1)[:, :32].t(),
    "rows far apart": lambda store: store.view(32, -1)[:, :16],
    "both far apart": lambda store: store.view(32, 16, -1)[:, :, 0],
    "one row of a store": lambda store: store.view(16, -1)[:, :1].t(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_small_view_of_a_large_store_takes_memory_for_itself_alone(view):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).eval()
    serve = recfuse.Predictor(torch.jit.script(model), [(torch.randn(4, 16),)])
    x = VIEWS[view](torch.empty(2**24)).normal_()
    with no_fallback():
        # The first request of a layout is the one that makes its steps.
        assert serve.allocations(x)[1] < 1e6
        assert_equal(serve(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def resident_megabytes():
    # What malloc keeps for later is not ours.
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


@torch.no_grad()
def test_memory_shrinks_again_after_a_huge_request():
    model, fast = din(JaggedDin(hidden=256))
    usual, huge = model.request(8, 20), model.request(2, 250_000)
    assert_served_in_steps(fast, model, usual)
    before = resident_megabytes()
    with no_fallback():
        # Its hidden layer alone has over 250 MB.
        fast(*huge)
        for _ in range(1000):
            fast(*usual)
    assert resident_megabytes() - before < 32


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, x: Tensor, ids: Tensor, lengths: Tensor):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        rows = torch.ops.fbgemm.jagged_to_padded_dense(self.table(ids), [offsets], [3], 0.0)
        return (rows.sum(1) + x).relu()


def bags(batch=3):
    return torch.randn(batch, 4), torch.arange(2 * batch), torch.full((batch,), 2)


@pytest.mark.parametrize(
    "reason, change",
    [
        ("computes in Double", lambda x, ids, lengths: (x.double(), ids, lengths)),
        ("needs gradients", lambda x, ids, lengths: (x.requires_grad_(), ids, lengths)),
        ("lengths do not divide its items", lambda x, ids, lengths: (x, ids, lengths - 1)),
    ],
)
def test_each_fallback_is_counted_with_its_reason(reason, change):
    model = Bags().requires_grad_(False)
    fast, request = rewritten(model, [bags(2), bags(4)]), change(*bags())
    with fallbacks_counted() as reasons:
        for _ in range(3):
            assert_equal(fast(*request), model(*request), exact=False)
    assert [(reason in text, count) for text, count in reasons.items()] == [(True, 3)], reasons
    assert_served_in_steps(fast, model, bags())


@torch.no_grad()
def test_bad_id_is_counted_and_raises():
    fast, (x, ids, lengths) = rewritten(Bags(), [bags(2), bags(4)]), bags()
    with fallbacks_counted() as reasons, pytest.raises(RuntimeError, match="index out of range"):
        fast(x, ids + 5, lengths)
    assert reasons.total() == 1


class DropsAPiece(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.dropped = nn.Linear(90, 3), nn.Linear(90, 90)

    def forward(self, x: Tensor):
        return torch.cat([self.kept(x), self.dropped(x)], 1)[:, :3].relu()


def test_layer_that_nothing_reads_keeps_no_request_from_the_steps():
    model, x = torch.jit.script(DropsAPiece().eval()), torch.randn(5, 90)
    fast = reloaded(recfuse.optimize(model, [(x,)]))
    with no_fallback(), torch.no_grad():
        assert_equal(fast(x), model(x), exact=False)
