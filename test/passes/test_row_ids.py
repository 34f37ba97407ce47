"""Ids that are mapped before a lookup, and ops that could hide a shape from the rewrite."""

import pytest
import torch
from torch import Tensor, nn

import recfuse
from differential.exports import HASHES, MASKED_WRITES, ROWS
from support.answers import assert_equal, ops_run_by
from support.rewriting import as_module, jagged, rewrite, without_methods
from support.steps import no_fallback

LIBRARY = torch.library.Library("ids_test", "DEF")
LIBRARY.define("widen(Tensor x) -> Tensor")
LIBRARY.impl("widen", lambda x: torch.cat([x, x], -1), "CPU")

FINDS = [
    "place = torch.searchsorted(self.known[:-1], x)",
    "hit = self.known[place] == x",
    "y = torch.empty_like(x)",
]
SUMMARIES = [
    "torch.segment_reduce(torch.embedding(self.table, y % ROWS), 'sum', lengths=counts)",
    "torch.embedding_bag(self.table, y % ROWS, counts.cumsum(0) - counts)[0]",
]


def mapping(lines, summary=SUMMARIES[0]):
    model = nn.Module()
    model.register_buffer("known", torch.arange(ROWS) * 2)
    model.register_buffer("slots", torch.randperm(ROWS))
    model.register_buffer("edges", torch.tensor([0.5, 1.0, 1.0, 4.2]))
    model.register_buffer("table", torch.randn(ROWS, 8))
    model = without_methods(model.eval())
    body = "".join(f"  {line}\n" for line in [*lines, f"return {summary}"])
    model.define("def forward(self, counts, x):\n" + body.replace("ROWS", str(ROWS)))
    return model


def rewritten(model):
    # With one id in each bag, the items could pass for the rows.
    samples = [(torch.ones(6, dtype=torch.int64), torch.arange(6)), jagged(2)]
    lengths, ids = jagged(40, rows=30)
    unlike = [(lengths, ids), (lengths, ids - 9), (lengths, ids * 2**58), jagged(3, longest=0)]
    return rewrite(model, samples, unlike, exact=False)


def ops_in_torch(result):
    with no_fallback():
        ran = ops_run_by(result.module, *jagged(50, rows=30))
    maps = "searchsorted bucketize index index_put_ where remainder floor_divide fmod div __xor__"
    return ran & {f"aten::{name}" for name in [*maps.split(), "segment_reduce", "embedding"]}


@pytest.mark.parametrize("summary", SUMMARIES)
@pytest.mark.parametrize("spelling", HASHES[:-4])
def test_hash_runs_in_a_program(spelling, summary):
    assert not ops_in_torch(rewritten(mapping([f"y = {spelling}"], summary)))


@pytest.mark.parametrize("spelling", HASHES[-4:])
def test_other_hash_is_left_to_torch(spelling):
    ops = rewritten(mapping([f"y = {spelling}"])).ops
    names = ("floor_divide", "remainder", "__rshift__", "searchsorted")
    assert any(ops[f"aten::{name}"] for name in names) and not ops["aten::segment_reduce"]


@pytest.mark.parametrize("writes", MASKED_WRITES[:3])
def test_masked_writes_become_choices(writes):
    result = rewritten(mapping(FINDS + writes))
    assert result.fired("drop_masks") and not ops_in_torch(result)


@pytest.mark.parametrize("writes", MASKED_WRITES[3:])
def test_other_masked_write_stays(writes):
    assert rewritten(mapping(FINDS + writes)).ops["aten::index_put_"]


def test_changed_map_keeps_the_fast_path():
    model = mapping(FINDS + MASKED_WRITES[0])
    result, request = rewritten(model), jagged(20, rows=30)
    for each in (model, result.module):
        each.known.add_(1)
        each.slots.copy_(each.slots.flip(0))
    assert_equal(result.module(*request), model(*request), exact=False)
    assert not ops_in_torch(result)


def after_randn(self, x: Tensor):
    votes = torch.randn(x.size()[:-1] + [4])  # noqa: RUF005
    return torch.einsum("bsh,bsk->bkh", x, votes.softmax(2))


def after_two_draws(self, x: Tensor):
    noise = torch.rand_like(x.tanh())
    weights = (x + torch.rand(x.shape)).softmax(2)
    return torch.einsum("bsh,bsk->bkh", x.sigmoid(), weights) + noise.sum()


def after_tolist(self, x: Tensor):
    sizes: list[int] = (x[0, :2, 0] * 0 + 3).long().tolist()
    return torch.einsum("bsh,bsk->bkh", x, x.split(sizes, 2)[0].softmax(2))


def after_custom_op(self, x: Tensor):
    return torch.einsum("bsh,bsk->bkh", x, torch.ops.ids_test.widen(x).softmax(2))


def after_loop(self, x: Tensor):
    y = x
    while bool(y.abs().max() > 0.5):
        y = y * 0.5
    return torch.einsum("bsh,bsk->bkh", x, y.softmax(2))


@pytest.mark.parametrize(
    "function", [after_randn, after_two_draws, after_tolist, after_custom_op, after_loop]
)
def test_shape_is_known_whatever_made_it(function):
    model, samples = as_module(function), [(torch.randn(batch, 5, 6),) for batch in (2, 7)]
    state = torch.get_rng_state()
    assert "aten::einsum" not in recfuse.explain(model, samples)["fast_path"]
    assert torch.get_rng_state().equal(state)
    answers = []
    for each in (recfuse.optimize(model, samples), model):
        torch.manual_seed(1)
        answers.append(each(*samples[1]))
    assert_equal(*answers, exact=False)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter = torch.classes.fbgemm.AtomicCounter()

    def forward(self, x: Tensor):
        y = x * self.counter.increment()
        return torch.einsum("bsh,bsk->bkh", y, y)


def test_explain_blames_the_op_that_it_cannot_run():
    report = recfuse.explain(torch.jit.script(Counting().eval()), [(torch.randn(3, 5, 6),)])
    messages = " ".join(each["message"] for each in report["remarks"] if not each["applied"])
    assert "follows from prim::CallMethod" in messages
    assert "no sample" not in messages and "raises" not in messages


def test_longest_history_runs_in_static_runtime():
    ends = "torch.ops.fbgemm.asynchronous_complete_cumsum(counts)"
    padded = f"torch.embedding(self.table, x), [{ends}], [int(counts.max().item())], 0.0"
    model = mapping([], f"torch.ops.fbgemm.jagged_to_padded_dense({padded}).softmax(1).amax(1)")
    served, request = recfuse.Predictor(model, [jagged(9), jagged(20)]), jagged(30)
    assert served.engine == "Static Runtime"
    assert_equal(served(*request), model(*request), exact=False)


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.trips = 0

    def forward(self, x: Tensor):
        self.trips = 0
        while self.trips < x.size(0) // 3:
            x = torch.cat([x, x], 1)
            self.trips += 1
        return torch.einsum("bsh,bsk->bkh", x, x.softmax(2))


def test_loop_sees_what_it_stored():
    result = rewrite(Doubling(), [(torch.randn(6, 2, 4),)], exact=False, static=False)
    assert not result.ops["aten::einsum"]


def routes(self, low: Tensor, votes: Tensor):
    interests = torch.einsum("bsh,bsk->bkh", low, votes.softmax(2))
    return torch.einsum("bkh,bsh->bsk", interests, low).tanh()


def test_few_interests_stay_one_matrix():
    samples = [(torch.randn(batch, 30, 32), torch.randn(batch, 30, 8)) for batch in (3, 5)]
    unlike = [(torch.randn(2, 7, 32), torch.randn(2, 7, 40))]
    (program,) = rewrite(routes, samples, unlike, exact=False).report["programs"]
    assert program.count("matrices of depth") == 2 and "over runs" not in program
