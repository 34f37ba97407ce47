"""The best items, chosen as they are scored."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import recfuse
from support.answers import assert_equal, ops_run_by, run
from support.sequences import Served
from support.steps import in_steps

# Enough for 8-bit codes and for two threads, and no multiple of a block.
ITEMS, WIDTH, BEST = 27_011, 20, 30
FORMS = {
    "plain": lambda m, user, seen: user @ m.items.T,
    "bias and scale": lambda m, user, seen: nn.functional.linear(user, m.items, m.bias) / 0.07,
    "signed scales": lambda m, user, seen: user @ m.items.T * m.bias,
    "normalized": lambda m, user, seen: user @ nn.functional.normalize(m.items).T,
    "divided": lambda m, user, seen: user @ (m.items / m.bias.abs().add(0.5).unsqueeze(1)).T,
    "interests": lambda m, user, seen: (m.interests(user).view(-1, 3, WIDTH) @ m.items.T).amax(1),
    "seen": lambda m, user, seen: (user @ m.items.T).scatter_(1, seen, -torch.inf),
    "without padding": lambda m, user, seen: (user @ m.items.T)[:, 1:],
}


class Retrieval(nn.Module):
    def __init__(self, form="plain"):
        super().__init__()
        self.form = FORMS[form]
        self.items, self.bias = (
            nn.Parameter(torch.randn(ITEMS, WIDTH)),
            nn.Parameter(torch.randn(ITEMS)),
        )
        self.interests = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, user, seen):
        scores, items = self.form(self, user, seen).topk(BEST)
        return scores, items


def request(batch, model=None):
    """With a model, the users have seen some of their best items."""
    user = torch.randn(batch, WIDTH)
    if model is None:
        return user, torch.randint(ITEMS, (batch, 5))
    return user, (user @ model.items.T).topk(9)[1][:, ::2].contiguous()


def serve(form="plain"):
    return Served(Retrieval(form), [request(5), request(3)])


def assert_best(served, arguments):
    """Each item has its score, and the scores are the original's."""
    scores, items = in_steps(served.module, *arguments)
    everything = served.model.form(served.model, *arguments)
    assert_equal(scores, everything.topk(BEST)[0], rtol=1e-5, atol=1e-4)
    assert_equal(scores, everything.gather(1, items), rtol=1e-5, atol=1e-4)
    assert all(len(set(row)) == BEST for row in items.tolist())
    return scores, items


@pytest.mark.parametrize("form", FORMS)
def test_scores_are_never_written(form):
    served = serve(form)
    assert served.says("items are chosen as they are scored")
    assert served.says("divided in their place") == (form == "normalized")
    assert not {"aten::topk", "aten::matmul"} & ops_run_by(served.module, *request(2))
    for batch in (1, 2, 7, 9, 70):
        assert_best(served, request(batch, served.model))


@pytest.mark.parametrize("form", FORMS)
def test_codes_and_threads_change_no_bit(form):
    served = serve(form)
    arguments = request(1, served.model)
    first = served.module(*arguments)
    before = torch.get_num_threads()
    try:
        for threads in (1, 1, 1, 2):
            torch.set_num_threads(threads)
            assert_equal(served.module(*arguments), first)
    finally:
        torch.set_num_threads(before)


def test_codes_are_read_in_place_of_the_items():
    """A write that torch does not count is the one way to tell."""
    served, (user, seen) = serve(), request(1)
    assert_best(served, (user, seen))
    for _ in range(2):
        served.module(user, seen)
    served.module.items.data[-1] = user[0] * 9
    assert served.module(user, seen)[1][0, 0] != ITEMS - 1
    served.module.recfuse_refresh()
    assert served.module(user, seen)[1][0, 0] == ITEMS - 1


def test_update_of_rows_keeps_the_codes_of_the_others():
    served, (user, seen) = serve(), request(1)
    predictor = recfuse.Predictor(served.module)
    for _ in range(4):
        predictor(user, seen)
    served.module.items.data[-1] = user[0] * 9
    predictor.update({"items": user * 5}, rows={"items": torch.tensor([20_000])})
    assert predictor(user, seen)[1][0, 0] == 20_000


def test_write_in_place_is_followed():
    served, (user, seen) = serve(), request(1)
    for row in (20_000, 21_000):
        for _ in range(2):
            assert_best(served, (user, seen))
        served.set_row("items", row, user[0] * row)
        assert assert_best(served, (user, seen))[1][0, 0] == row


@pytest.mark.parametrize("batch", [1, 20])
def test_nan_ranks_first_and_ties_go_to_the_first_item(batch):
    served, (user, seen) = serve(), request(batch)
    user = user.abs()
    served.set_row("items", [25_000, 40, 9_000], 50.0)
    served.set_row("items", [26_000, 15_000], torch.nan)
    served.set_row("items", 22_000, 1e30)
    for _ in range(3):
        items = assert_best(served, (user, seen))[1]
        assert items[:, :6].tolist() == [[15_000, 26_000, 22_000, 40, 9_000, 25_000]] * batch
    assert assert_best(served, (user * 0, seen))[1][0, 2:].tolist() == list(range(BEST - 2))


def test_seen_item_that_does_not_exist_raises():
    served, (user, seen) = serve("seen"), request(2)
    seen[1, 2] = ITEMS
    assert run(served.model, (user, seen)).error and run(served.module, (user, seen)).error


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Linear(WIDTH, 8)

    def forward(self, user, seen):
        return self.experts(user).relu().topk(6)[1]


def test_choice_among_few_stays_with_torch_which_breaks_their_ties():
    served = Served(Gate(), [request(5), request(3)])
    assert "aten::topk" in served.report["fast_path"] and served.says("it chooses among few")


@pytest.mark.parametrize("simd", ["portable", "avx2"])
def test_codes_of_other_instruction_sets(simd):
    if simd != "portable" and simd not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {simd}")
    chosen = "(change_no_bit and interests) or nan_ranks or in_place"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    result = subprocess.run(
        command, env=os.environ | {"RECFUSE_SIMD": simd}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_items_that_need_gradients_are_normalized_in_their_place():
    model = torch.jit.trace(Retrieval("normalized").eval(), request(2), check_trace=False)
    remarks = recfuse.explain(model, [request(2)])["remarks"]
    assert any("divided in their place" in each["message"] for each in remarks)
