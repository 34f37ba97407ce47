"""GRUs and LSTMs in row programs."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from support.answers import assert_equal, run
from support.sequences import ITEMS, WIDTH, Served, at_last, history

KINDS = [(nn.GRU, 1, False), (nn.GRU, 2, True), (nn.LSTM, 2, False), (nn.LSTM, 1, True)]
SAMPLES = [history(5), history(3, 9)]


class Padded(nn.Module):
    def __init__(self, kind=nn.GRU, layers=1, both=False):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.cell = kind(
            WIDTH, 19, layers, batch_first=True, bidirectional=both, dropout=0.5 * (layers > 1)
        )

    def forward(self, ids, lengths):
        return at_last(self.cell(self.items(ids))[0], lengths)


class Packed(Padded):
    def __init__(self, *kind, is_sorted=False):
        super().__init__(*kind)
        self.is_sorted = is_sorted

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.items(ids), lengths, True, self.is_sorted)
        outputs, last = self.cell(packed)
        padded, counts = pad_packed_sequence(outputs, True, 0.25)
        return padded, last, counts


class PackedToLength(Padded):
    def forward(self, ids, lengths):
        outputs, last = self.cell(pack_padded_sequence(self.items(ids), lengths, True, False))
        return pad_packed_sequence(outputs, True, total_length=ids.size(1))[0].sum(1) + last[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_padded(kind):
    served = Served(Padded(*kind), SAMPLES)
    assert (
        served.says(f"fused {kind[1] * (1 + kind[2])} recurrences")
        and "Its window" in served.programs
    )
    for sizes in [(1, 1), (1, 30), (70, 11)]:
        served.check(*history(*sizes))
    ids, lengths = history(6, 20)
    served.check(torch.randint_like(ids, ITEMS), lengths)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ["trace", "script"])
def test_packed(kind, route):
    served = Served(Packed(*kind), SAMPLES, route)
    assert "recfuse::packed_" in served.programs
    assert not {"aten::sort", "aten::gru", "aten::lstm"} & served.report["fast_path"].keys()
    for request in [history(1, 1), history(3, 20, lengths=[2, 7, 7]), history(40, 11)]:
        served.check(*request)
    for lengths in ([2, 0], [-1, 3]):
        request = history(2, lengths=lengths)
        assert run(served.model, request).error and run(served.module, request).error


def test_packed_and_padded_to_the_same_length_is_one_program():
    served = Served(PackedToLength(), SAMPLES)
    assert [node for node in served.report["fast_path"] if node.startswith("aten::")] == []
    served.check(*history(9, 25))


def test_packing_that_needs_sorted_lengths_stays():
    served = Served(Packed(is_sorted=True), [history(3, lengths=[9, 4, 2])])
    assert "aten::gru" in served.report["fast_path"]
    assert run(served.module, history(2, lengths=[1, 5])).error


class LastState(Padded):
    def forward(self, ids, lengths):
        return self.cell(self.items(ids))[1][0]


def test_the_last_state_has_seen_the_padding():
    served = Served(LastState(), SAMPLES)
    ids, lengths = history(4, 30, lengths=[1, 30, 2, 9])
    served.check(ids, lengths)
    served.set_row("items.weight", 0, torch.nan)
    assert served.check(ids, lengths).isnan().any(1).tolist() == [True, False, True, True]


def test_nan_after_the_last_needed_step_reaches_nothing():
    served = Served(Padded(), SAMPLES)
    request = history(4, 30)
    before = served.check(*request)
    served.set_row("items.weight", 0, torch.nan)
    assert_equal(served.check(*request), before)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.gate, self.fresh = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, ids, lengths):
        x = self.items(ids)
        state = torch.zeros(ids.size(0), WIDTH)
        for step in range(12):
            both = torch.cat([x[:, step], state], 1)
            share = self.gate(both).sigmoid() * (lengths > step).unsqueeze(1)
            state = (1 - share) * state + share * self.fresh(both).tanh()
        return state


def test_cell_that_is_written_by_hand():
    served = Served(ByHand(), SAMPLES[:1])
    assert served.says("fused 24 products")
    served.check(*history(9))
