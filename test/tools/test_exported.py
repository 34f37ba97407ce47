"""Models from torch.export, and eager ones."""

import zipfile
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch._export.serde.serialize import serialize
from torch.export import Dim, export
from torch.testing._internal.two_tensor import TwoTensor

import recfuse
from support.answers import reloaded
from support.command import command, refusal
from tools.models.public_models import CASES, build

Scores = namedtuple("Scores", "click buy")
BATCH = {0: Dim.DYNAMIC}


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({"user-id": nn.Embedding(9, 4), "c": nn.EmbeddingBag(9, 4)})
        self.head = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2))

    def forward(self, fields):
        rows = [self.tables["user-id"](fields["user"]), self.tables["c"](fields["clïcks"])]
        scores = self.head(torch.cat(rows, 1).view(fields["user"].size(0), -1))
        return {"scores": Scores(scores[:, 0], scores[:, 1]), "more": Scores(*rows)}


def request(batch):
    return {"user": torch.randint(9, (batch,)), "clïcks": torch.randint(9, (batch, 3))}


@pytest.fixture
def model():
    return Ranker().eval()


def exported(model, batch=Dim.DYNAMIC):
    shapes = ({key: {0: batch} for key in request(1)},)
    return export(model, (request(6),), dynamic_shapes=shapes)


@pytest.mark.parametrize("form", ["program", "core ATen", "path", "eager"])
def test_each_form_keeps_sizes_names_and_containers(model, tmp_path, form):
    given = model if form == "eager" else exported(model)
    if form == "core ATen":
        given = given.run_decompositions()
    if form == "path":
        given = tmp_path / "model.pt2"
        model.forward = lambda fields: dict(Ranker.forward(model, fields)["scores"]._asdict())
        torch.export.save(exported(model), given)
    samples = [(request(4),), (request(7),)]
    fast = reloaded(recfuse.optimize(given, samples))
    assert fast.state_dict().keys() == model.state_dict().keys()
    assert "recfuse::row_program" in str(recfuse.explain(given, samples)["fast_path"])
    assert recfuse.verify(given, fast, samples)["ok"]
    assert len(recfuse.profile(given, inputs=samples, seconds=0)["speedups"]) == 2
    for call in (fast, recfuse.Predictor(given, samples)):
        for fields in map(request, (1, 2, 33)):
            torch.testing.assert_close(call(fields=fields), model(fields))
            assert form == "path" or call(fields)["scores"]._fields == Scores._fields


def test_checks_stay(model):
    fast = recfuse.optimize(exported(model, Dim("batch", min=3, max=20)))
    for fields, cause in [
        (request(21), "<= 20"),
        (request(2), ">= 3"),
        (request(5) | {"clïcks": request(4)["clïcks"]}, r"size\(0\) == fields"),
        (request(5) | {"clïcks": torch.zeros(5, 4).long()}, r"size\(1\) == 3"),
    ]:
        with pytest.raises(torch.jit.Error, match=cause):
            fast(fields)


class Calls(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return self.body(self, x)


def data_dependent(self, x):
    size = (x > 0).sum().item()
    torch._check(size >= 1)
    return torch.ones(size) * x.sum()


def splits(self, x):
    return [each.sum() for each in x.view(-1).split(torch.ones_like(x).long().sum(0).tolist())]


def counts(self, x):
    self.count += 1
    return x.mul_(2) + self.count


def without_gradients(self, x):
    with torch.no_grad():
        return x.softmax(1)


BODIES = {
    "sizes": lambda _, x: x.view(-1)[: x.size(0) * 3 // 2] / x.size(0) ** 0.5,
    "literals": lambda _, x: x.masked_fill(x > 0, -torch.inf).clamp(min=-1e30)[:, ::2] + True,
    "many results": lambda _, x: [*x.topk(2)[:1], *x.split(4, 1), *x.chunk(2, 1), x.max(1)[0]],
    "indexing": lambda _, x: (x[:, torch.tensor([2, 0])], x[x > 0], x[None, ..., -1]),
    "casts": lambda _, x: (x.long().float().half(), torch.arange(x.size(0)), x.to(torch.bool)),
    "bools": lambda _, x: (torch.where(x > 0, True, False) & True, torch.full(x.shape, True)),
    "bfloat16": lambda _, x: nn.functional.linear(
        x.bfloat16(), torch.eye(4).bfloat16() / 3, x[0].bfloat16()
    ),
    "number first": lambda _, x: (7 // (x.abs() + 1), 2 - x, 2.0 ** x.long()),
    "bools in place": lambda _, x: (x > 0).__iand__(True),
    "rounded size": lambda _, x: x.sum(0) * round(x.size(0) / 2),
    "numbers": lambda _, x: (x + 1, x.size(0), None),
    "cond": lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "einsum": lambda _, x: torch.einsum("bi,bj->bij", x, x).norm(dim=(1, 2)),
    "data dependent": data_dependent,
    "splits": splits,
    "no_grad": without_gradients,
    "writes": counts,
}


@pytest.mark.parametrize("decomposed", [False, True], ids=["as exported", "core ATen"])
@pytest.mark.parametrize("body", BODIES)
def test_kinds_of_nodes(body, decomposed):
    program = export(Calls(BODIES[body]), (torch.rand(5, 4),), dynamic_shapes=(BATCH,))
    fast = reloaded(recfuse.optimize(program.run_decompositions() if decomposed else program))
    original = Calls(BODIES[body])
    for batch in (3, 8, 2, 11):
        ours = torch.randn(batch, 4)
        theirs = ours.clone()
        torch.testing.assert_close((fast(ours), ours), (original(theirs), theirs))


def test_results_keep_their_fields_and_are_the_callers_own():
    body = Calls(lambda _, x: (x.topk(2), torch.zeros(1)))
    fast = recfuse.optimize(export(body, (torch.rand(5, 4),), dynamic_shapes=(BATCH,)))
    for _ in range(4):
        best, zero = fast(torch.eye(4))
        assert best.indices[:, 0].tolist() == [0, 1, 2, 3] and zero.add_(1) == 1


def test_assertions_on_values_stay():
    body = Calls(lambda _, x: nn.functional.one_hot(x, 3))
    program = export(body, (torch.tensor([0, 2]),), dynamic_shapes=(BATCH,)).run_decompositions()
    with pytest.raises(torch.jit.Error, match="must be smaller"):
        recfuse.optimize(program)(torch.tensor([0, 3]))


def test_remainder_by_an_empty_size_raises():
    class Views(nn.Module):
        def forward(self, dense, ids):
            return dense + ids.view(dense.size(0), -1).sum(1)

    fast = recfuse.optimize(
        export(Views(), (torch.rand(6), torch.rand(18)), dynamic_shapes=(BATCH,) * 2)
    )
    with pytest.raises((RuntimeError, torch.jit.Error)):
        fast(torch.rand(0), torch.rand(0))


def test_parameter_that_the_program_writes_stays_as_it_was():
    model = Calls(lambda self, x: x + self.boost.detach().mul_(0.5))
    model.boost = nn.Parameter(torch.ones(4))
    fast = recfuse.optimize(export(model, (torch.rand(5, 4),), dynamic_shapes=(BATCH,)))
    assert model.boost.eq(1).all() and fast(torch.zeros(2, 4)).eq(0.5).all()


def test_weight_that_only_python_can_run_is_refused():
    model = nn.Linear(4, 2)
    model.weight = nn.Parameter(TwoTensor(torch.ones(2, 4), torch.ones(2, 4)), requires_grad=False)
    with pytest.raises(recfuse.ExportError, match="weight, which is a TwoTensor"):
        recfuse.optimize(export(model, (torch.rand(5, 4),), dynamic_shapes=(BATCH,)))


def test_archive_of_torch_2_7(tmp_path):
    layer, path = nn.Linear(4, 2), tmp_path / "old.pt2"
    parts = serialize(export(layer, (torch.rand(5, 4),), dynamic_shapes=(BATCH,)))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("serialized_exported_program.json", parts.exported_program)
        for name in ("state_dict", "constants", "example_inputs"):
            archive.writestr(f"serialized_{name}.pt", getattr(parts, name))
        archive.writestr("version", "8.7")
        archive.writestr("extra_files/notes.txt", "kept")
    command("optimize", path, "-o", tmp_path / "fast.pt", "--seconds", "0")
    extras, x = {"notes.txt": ""}, torch.rand(3, 4)
    torch.testing.assert_close(
        torch.jit.load(tmp_path / "fast.pt", _extra_files=extras)(x), layer(x)
    )
    assert extras == {"notes.txt": b"kept"}


def test_checks_of_listed_sizes_stay():
    class Splits(nn.Module):
        def forward(self, values, lengths):
            sizes = lengths.tolist()
            torch._check(sizes[0] <= 3)
            return values.split(sizes)

    example = torch.ones(5), torch.tensor([2, 3])
    fast = recfuse.optimize(export(Splits(), example, dynamic_shapes=(BATCH, None)))
    assert [len(each) for each in fast(torch.ones(7), torch.tensor([3, 4]))] == [3, 4]
    for lengths in ([4, 3], [-1, 8], [3, 3]):
        with pytest.raises((RuntimeError, torch.jit.Error)):
            fast(torch.ones(7), torch.tensor(lengths))


def test_eager_model_refuses_what_its_export_would_get_wrong():
    def centres(_, fields):
        x = torch.cat(list(fields.values()), 1)
        return x - x.mean(0) * torch.tensor(0.5).to(x.dtype) if x.size(0) > 1 else x

    def fields(batch):
        return {"a": torch.rand(batch, 2), "b": torch.rand(batch, 2)}

    fast, usual = recfuse.optimize(Calls(centres), [(fields(4),)]), fields(3)
    for each in (usual, fields(1)):
        torch.testing.assert_close(fast(each), centres(None, each))
    for other in (dict(reversed(usual.items())), usual | {"a": usual["a"].half()}):
        with pytest.raises(torch.jit.Error, match="was exported for requests where"):
            fast(other)


def test_eager_model_refuses_an_empty_size_only_if_it_branches_on_it():
    class Pools(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(5, 2)

        def forward(self, ids, offsets, history):
            mean = history.mean(0) if history.numel() > 0 else history.new_zeros(2)
            return self.bag(ids, offsets) + mean

    model, ids, history = Pools(), torch.tensor([1, 4, 2]), torch.rand(4, 2)
    fast = recfuse.optimize(model, [(ids, torch.tensor([0, 2]), history)])
    no_ids = ids[:0], torch.tensor([0, 0]), history
    torch.testing.assert_close(fast(*no_ids), model(*no_ids))
    with pytest.raises(torch.jit.Error, match=r"where history.size\(0\) > 0"):
        fast(ids, torch.tensor([0, 2]), history[:0])


def test_eager_arguments_keep_their_positions():
    class Skips(nn.Module):
        def forward(self, a, b=None, c=None):
            return a - c if b is None else a * b

    a, c = torch.rand(2, 3)
    fast = recfuse.optimize(Skips(), [{"c": c, "a": a}])
    torch.testing.assert_close([fast(a, None, c), fast(a, b=None, c=c)], [a - c] * 2)


def test_refusal_names_the_op_and_the_line(tmp_path):
    class Reinterprets(nn.Module):
        def forward(self, x):
            return x.view(torch.int32)

    program = export(Reinterprets(), (torch.ones(2),))
    cause = r"aten.view.dtype.*test_exported.py:\d+: return x.view"
    with pytest.raises(recfuse.ExportError, match=cause):
        recfuse.optimize(program)
    torch.export.save(program, tmp_path / "model.pt2")
    assert "aten.view.dtype" in refusal("explain", tmp_path / "model.pt2")


def test_fixed_batch_gets_a_warning(model):
    with pytest.warns(recfuse.ExportWarning, match="fixes the batch"):
        recfuse.optimize(export(model, (request(4),)))


def test_command_takes_a_pt2(tmp_path):
    layers, path = nn.Sequential(nn.Linear(4, 3), nn.ReLU()).eval(), tmp_path / "model.pt2"
    program = export(layers, (torch.rand(5, 4),), dynamic_shapes=(BATCH,))
    torch.export.save(program, path, extra_files={"notes.txt": "kept"})
    assert "would replace the input" in refusal("optimize", path, "-o", path)
    assert "verified on 1" in command("optimize", path, "-o", tmp_path / "fast.pt").stdout
    extras, x = {"notes.txt": ""}, torch.randn(9, 4)
    torch.testing.assert_close(
        torch.jit.load(tmp_path / "fast.pt", _extra_files=extras)(x), layers(x)
    )
    assert extras == {"notes.txt": b"kept"}


def test_remarks_name_the_models_line(model):
    remarks = recfuse.explain(exported(model))["remarks"]
    placed = [each for each in remarks if each["location"]]
    assert placed
    assert all("test_exported.py:" in each["location"] for each in placed)
    assert all("self." in each["source"] or "Scores" in each["source"] for each in placed)


@pytest.mark.parametrize("name", CASES)
def test_public_models_answer_at_other_batch_sizes(tmp_path, name):
    case = build(name)
    torch.export.save(case.exported(), tmp_path / "model.pt2")
    samples = case.workload.samples()
    kinds = recfuse.explain(tmp_path / "model.pt2", samples)["fast_path"]
    assert not [
        kind for kind in kinds if kind.startswith(("aten::embedding", "aten::linear", "prim::If"))
    ]
    fast = reloaded(recfuse.optimize(tmp_path / "model.pt2", samples))
    # Export's own check refuses one item of this model.
    for fields in map(case.request, (2 if name == "torchrec_dlrm" else 1, 5, 130)):
        torch.testing.assert_close(fast(fields), case.model(fields))
