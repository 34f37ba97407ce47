"""A Predictor is warm when it is made. What a request has to compile or pack, it allocates for."""

import io
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, reloaded
from support.rewriting import as_module


@pytest.mark.parametrize("name", ["din", "small_dlrm"])
def test_first_request_from_a_saved_file_is_like_later_ones(workload_file, tmp_path, name):
    path = workload_file(name)
    requests = torch.load(path.with_suffix(".requests.pt"))
    recfuse.optimize(path, requests, check=False).save(tmp_path / "fast.pt")
    predictor = recfuse.Predictor(tmp_path / "fast.pt")
    assert predictor.counters()["requests"] == 0
    first, _, later = (predictor.allocations(*requests[1]) for _ in range(3))
    assert first[0] == later[0]
    assert predictor.counters()["misses"] == predictor.counters()["fallbacks"] == {}


def test_neither_path_goes_through_torchs_optimizer(workload_file):
    path = workload_file("din")
    data, device = torch.load(path.with_suffix(".requests.pt"))[0]
    predictor, original = recfuse.Predictor(path, [(data, device)]), torch.jit.load(path)
    narrow = {key: each.int() for key, each in data.items()}
    with torch.no_grad():
        expected = original(data, device)
    compiled_last = str(torch.jit.last_executed_optimized_graph())
    for request in (data, narrow):
        assert_equal(predictor(request, device), expected, exact=False)
    assert sum(predictor.counters()["misses"].values()) == 1
    assert str(torch.jit.last_executed_optimized_graph()) == compiled_last


def test_saved_file_has_the_lengths_of_samples_and_none_of_their_data():
    def pools(self, ids: Tensor, lengths: Tensor, dense: Tensor):
        return torch.segment_reduce(ids.float(), "sum", lengths=lengths) + dense

    ids, lengths = torch.full((5,), 0x5EC2E75EC2E7), torch.tensor([2, 3])
    dense = torch.full((2,), 1234.5678)
    saved = recfuse.optimize(as_module(pools), [(ids, lengths, dense)]).save_to_buffer()
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    held = [each.numpy().tobytes() in contents for each in (ids[:1], dense[:1], lengths)]
    assert held == [False, False, True]


class Stateful(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.calls, self.seen = way, 0, [torch.zeros(1)]
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor):
        if self.way == "attribute":
            self.calls += 1
        if self.way == "view":
            self.total[:1].add_(1)
        if self.way == "list":
            self.seen.append(x)
        if self.way == "random":
            x = x + torch.rand_like(x)
        if self.way == "request":
            x.add_(1)
        return x + self.calls + self.total.sum() + len(self.seen)


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize("way", ["attribute", "view", "list", "random", "request"])
def test_warming_up_leaves_no_trace(way, rewrite):
    model, sample = torch.jit.script(Stateful(way).eval()), torch.zeros(3)
    original = reloaded(model)
    torch.manual_seed(1)
    expected = original(sample.clone())
    torch.manual_seed(1)
    predictor = recfuse.Predictor(model, [(sample,)], rewrite=rewrite)
    assert not sample.any()
    assert_equal(predictor(sample), expected)


FORKS = """
import os, signal, torch, recfuse
from torch import nn
torch.set_num_threads(2)
model = nn.Sequential(nn.Embedding(1000, 16), nn.Flatten(), nn.Linear(416, 256)).eval()
ids = torch.randint(1000, (512, 26))
predictor = recfuse.Predictor(torch.jit.script(model), [(ids,)])
expected = predictor(ids)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int(not predictor(ids).equal(expected)))
assert os.wait()[1] == 0 and predictor(ids).equal(expected)
"""


def test_worker_that_is_forked_after_the_warm_up_serves(tmp_path):
    (tmp_path / "forks.py").write_text(FORKS)
    assert subprocess.run([sys.executable, tmp_path / "forks.py"]).returncode == 0
