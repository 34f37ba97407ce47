"""What a server can see of its requests."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import ops_run_by

IDS = torch.arange(6).view(3, 2)
FALLBACK = "row_program: the default dtype is not float32"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(6, 4), nn.Linear(8, 1)

    def forward(self, fields: dict[str, Tensor]):
        ids = fields["ids"].view(-1, 2)
        if "flip" in fields:
            ids = ids.flip(1)
        return self.head(self.table(ids).flatten(1))


def rewritten():
    return recfuse.optimize(torch.jit.script(Ranker().eval()), [({"ids": IDS},)])


def fall_back(model):
    torch.set_default_dtype(torch.float64)
    try:
        model({"ids": IDS})
    finally:
        torch.set_default_dtype(torch.float32)


def warnings_of(call, times):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(times):
            call()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("engine", ["static", "auto", "interpreter"])
def test_predictor_counts_each_kind_with_its_reason(engine):
    module = rewritten()
    predictor, other = recfuse.Predictor(module, engine=engine), recfuse.Predictor(module)
    predictor({"ids": IDS})
    (warning,) = warnings_of(lambda: predictor({"ids": IDS, "flip": IDS}), 2)
    miss = 'the guard expects that arguments[0]["flip"] is absent'
    assert miss in warning
    for ids in (IDS + 1, IDS + 2):
        with pytest.raises((RuntimeError, IndexError)):
            predictor({"ids": ids})
    predictor.update({"head.bias": torch.ones(1)})
    (warning,) = warnings_of(lambda: fall_back(predictor), 3)
    assert FALLBACK in warning
    counted = predictor.counters()
    ((error, count),) = counted.pop("errors").items()
    assert count == 2 and "index out of range" in error
    assert counted.pop("held_seconds") > 0
    assert counted == {"requests": 8, "updates": 1, "misses": {miss: 2}, "fallbacks": {FALLBACK: 3}}
    assert not any(other.counters().values())


def test_plain_module_counts_for_itself():
    module, other = rewritten(), rewritten()
    with torch.no_grad():
        module({"ids": IDS})
        module.head.weight.mul_(2)
        module({"ids": IDS, "flip": IDS})
        with pytest.raises(RuntimeError):
            module({"ids": IDS + 1})
        with torch.autocast("cpu"):
            module({"ids": IDS})
    (warning,) = warnings_of(lambda: fall_back(module), 2)
    assert FALLBACK in warning
    counted = recfuse.counters(module)
    assert (counted["requests"], counted["updates"]) == (6, 1)
    assert counted["fallbacks"] == {FALLBACK: 2}
    assert counted["misses"]["autocast is on"] == 1 and len(counted["misses"]) == 2
    assert [each.split(":")[0] for each in counted["errors"]] == ["row_program"]
    assert not any(recfuse.counters(other).values())
    with pytest.raises(RuntimeError, match="only a model that was rewritten"):
        recfuse.counters(torch.jit.script(Ranker()))


def test_changed_module_misses_with_the_cause():
    module = rewritten().double()
    with pytest.warns(UserWarning, match="has another dtype"):
        module({"ids": IDS})
    assert ["has another dtype" in each for each in recfuse.counters(module)["misses"]] == [True]


def test_repaired_ids_count_as_a_fallback(workload_file):
    path = workload_file("small_dlrm")
    data, device = torch.load(path.with_suffix(".requests.pt"))[1]
    predictor = recfuse.Predictor(path, [(data, device)])
    with pytest.warns(UserWarning, match="quantized_lookup"):
        predictor(data | {"sparse3.values": torch.tensor([10**6])}, device)
    assert predictor.counters()["fallbacks"] == {"quantized_lookup: an id is not in its table": 1}


def test_no_count_is_lost_among_threads():
    predictor = recfuse.Predictor(rewritten())
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: predictor.time({"ids": IDS}, calls=2000), range(8)))
    assert predictor.counters()["requests"] == 16000


@pytest.mark.parametrize("engine", [None, "static", "interpreter"])
def test_fused_ops_show_in_torchs_profiler(engine):
    model = recfuse.Predictor(rewritten(), engine=engine) if engine else rewritten()
    with torch.no_grad():
        assert "recfuse::row_program_1" in ops_run_by(model, {"ids": IDS})
