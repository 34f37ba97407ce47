"""Eager modules as people have them: sizes of 1, objects as arguments, and any names."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim, export
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import recfuse
from support.answers import assert_equal, reloaded
from support.command import command
from support.steps import in_steps

# The eager model would give the right answer too.
pytestmark = pytest.mark.filterwarnings("error:recfuse. the eager model answers")
KEYS = ["class", "user-id", "性别"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_close(answer, expected):
    assert_equal(answer, expected, rtol=1e-4, atol=1e-5)


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.items, self.head = kind, nn.Embedding(30, 16), nn.Linear(16, 1)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), 1
        )

    def forward(self, history):
        x, padding = self.items(history), history == 0
        if self.kind == "attention":
            x = self.attention(x[:, :1], x, x, key_padding_mask=padding)[0]
        elif self.kind == "gru":
            x = self.gru(x)[0]
        elif self.kind == "encoder":
            x = self.encoder(x, src_key_padding_mask=padding)
        elif self.kind == "branch" and len(x) == 1:
            x = x.relu()
        scores = self.head(x.mean(1))
        return scores.squeeze().unsqueeze(-1) if self.kind == "squeeze" else scores


def history(batch, length=9):
    is_real = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(1, 30, (batch, length)) * is_real


@pytest.mark.parametrize("kind", ["attention", "gru", "encoder", "branch", "squeeze"])
def test_sizes_of_one_are_served_in_the_steps(kind):
    model = Sequence(kind).eval()
    fast = reloaded(recfuse.optimize(model, [(history(6),), (history(4),)]))
    for sizes in ((1, 9), (1, 1), (3, 1), (2, 5), (70, 12)):
        ids = history(*sizes)
        assert_close(in_steps(fast, ids), model(ids))
    assert_close(fast(ids.flip(1)), model(ids.flip(1)))


def dlrm():
    tables = [
        EmbeddingBagConfig(
            name=f"table{i}", embedding_dim=8, num_embeddings=20, feature_names=[key]
        )
        for i, key in enumerate(KEYS)
    ]
    return DLRM(EmbeddingBagCollection(tables), 4, [8], [8, 1]).eval()


def jagged(batch, keys=KEYS):
    lengths = torch.randint(4, (len(keys) * batch,))
    return KeyedJaggedTensor(keys, torch.randint(20, (int(lengths.sum()),)), lengths=lengths)


@pytest.mark.parametrize("form", ["eager", "exported"])
def test_dlrm_goes_in_unwrapped(form, tmp_path):
    model, samples = dlrm(), [(torch.randn(batch, 4), jagged(batch)) for batch in (6, 3)]
    given = model
    if form == "exported":
        shapes = {0: Dim.AUTO}, [{0: Dim.AUTO}, None, {0: Dim.AUTO}, None, None, None]
        given = export(model, samples[0], dynamic_shapes=shapes)
    fast = recfuse.optimize(given, samples)
    assert "aten::linear" not in recfuse.explain(given, samples)["fast_path"]
    assert recfuse.verify(given, fast, samples)["ok"]
    fast.save(tmp_path / "fast.pt")
    for serve in (fast, recfuse.Predictor(given, samples), recfuse.Predictor(tmp_path / "fast.pt")):
        for batch in (2, 70) if form == "exported" else (1, 2, 70):
            dense, sparse = torch.randn(batch, 4), jagged(batch)
            by_offsets = KeyedJaggedTensor(KEYS, sparse.values(), offsets=sparse.offsets())
            assert_close(serve(dense, sparse), model(dense, sparse))
            assert_close(serve(dense, sparse_features=by_offsets), model(dense, sparse))
    flat = {"values": sparse.values(), "lengths": sparse.lengths()}
    assert_close(torch.jit.load(tmp_path / "fast.pt")(dense, flat), model(dense, sparse))
    with pytest.raises(RuntimeError, match=r"where sparse_features\.keys is"):
        fast(dense, jagged(batch, KEYS[::-1]))


@dataclass(frozen=True)
class User:
    age: Tensor
    clicks: JaggedTensor
    boost: float = 2.0


@dataclass
class Scores:
    click: Tensor
    parts: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(20, 4, include_last_offset=True), nn.Linear(6, 1)

    def forward(self, request):
        user = request["user"]
        pooled = self.bag(user.clicks.values(), user.clicks.offsets())
        click = self.head(torch.cat([pooled, user.age, request["more"][0]], 1)) * user.boost
        again = JaggedTensor(user.clicks.values() + 1, lengths=user.clicks.lengths())
        return Scores(click + request["bias"], {"pooled": pooled, "all": [click], "ids": again})


def structured(batch, boost=2.0):
    user = User(torch.rand(batch, 1), jagged(batch, ["a"])["a"], boost)
    return {"user": user, "more": [torch.rand(batch, 1)], "bias": torch.rand(batch, 1)}


def test_dataclasses_and_mixed_dicts_go_in_and_come_out():
    model, samples = Structured().eval(), [(structured(5),), (structured(3),)]
    for serve in (recfuse.optimize(model, samples), recfuse.Predictor(model, samples)):
        for request in map(structured, (1, 2, 9)):
            answer, expected = serve(request), model(request)
            assert (
                answer.parts.pop("ids").to_dense()[0].equal(expected.parts.pop("ids").to_dense()[0])
            )
            assert_close(answer, expected)


def test_predictor_lets_the_eager_model_answer_what_its_export_refuses():
    model, request = Structured(), structured(3, boost=5.0)
    serve = recfuse.Predictor(model, [(structured(5),)])
    with pytest.warns(recfuse.ExportWarning, match="boost is 2.0"):
        assert_close(serve(request).click, model(request).click)
    assert model.training and model.head.training


def test_request_must_have_the_constants_of_the_sample():
    class Scales(nn.Module):
        def forward(self, request):
            return request["x"] * request.get("scale", 1)

    fast, x = recfuse.optimize(Scales(), [({"x": torch.arange(3), "scale": 2},)]), torch.arange(4)
    assert fast({"x": x, "scale": 2}).equal(x * 2)
    for request in ({"x": x}, {"x": x, "scale": 2.0}):
        with pytest.raises(RuntimeError, match="was exported for requests where"):
            fast(request)


def test_keywords_keep_their_defaults():
    class Masks(nn.Module):
        def forward(self, x, scale=3.0, mask=None, **others):
            return x * scale * mask + others.get("bias", 0)

    x = torch.rand(3)
    serve = recfuse.Predictor(Masks(), [{"x": x, "mask": x, "bias": x}])
    assert_close(serve(x, mask=x, bias=x), Masks()(x, mask=x, bias=x))
    with pytest.warns(recfuse.ExportWarning, match="bias"):
        assert_close(serve(x, mask=x), Masks()(x, mask=x))


def test_what_a_call_assigns_does_not_reach_the_callers_model():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = []
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls = self.calls + 1
            self.seen.append(1)
            return x + self.calls

    model = Counts().eval()
    with pytest.raises(recfuse.ExportError, match="write to that in place"):
        recfuse.optimize(model, [(torch.rand(3),)])
    assert model.calls == 0 and not model.seen


def test_exported_dataclass_comes_through_the_command(tmp_path):
    class Takes(nn.Module):
        def forward(self, given):
            return Scores(given.click * 2, {"a": given.parts["a"], "b": [given.click + 1]})

    torch.export.register_dataclass(Scores, serialized_type_name="test.Scores")
    request = Scores(torch.rand(3), {"a": torch.rand(2)})
    program = export(Takes(), (request,))
    with pytest.warns(recfuse.ExportWarning, match="fixes the batch"):
        recfuse.optimize(program).save(tmp_path / "fast.pt")
    assert "already rewritten" in command("explain", tmp_path / "fast.pt").stdout
    assert_close(recfuse.Predictor(tmp_path / "fast.pt")(request), Takes()(request))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({key: nn.Embedding(9, 4) for key in KEYS})

    def forward(self, ids, len):
        return torch.cat([table(ids[key]) for key, table in self.tables.items()], 1) / len


def test_weights_keep_any_name():
    model, other = Named().eval(), Named().eval()
    request = {key: torch.randint(9, (5,)) for key in KEYS}, torch.rand(5, 1)
    fast = recfuse.optimize(model, [request])
    assert list(fast.state_dict()) == list(model.state_dict())
    serve = recfuse.Predictor(reloaded(fast))
    serve.update(other.state_dict())
    fast.load_state_dict(other.state_dict())
    for each in (serve, fast):
        assert_close(each(request[0], len=request[1]), other(*request))


def test_model_follows_the_device_of_its_request():
    class Places(nn.Module):
        def forward(self, ids):
            return ids * torch.arange(ids.size(1), device=ids.device)

    report = recfuse.explain(Places(), [(history(4),)])
    assert not [each for each in report["remarks"] if "names the CPU" in each["message"]]
    assert recfuse.optimize(Places(), [(history(4),)])(history(2).to("meta")).is_meta


@pytest.mark.parametrize(
    ("traces", "cure"), [(True, "torch.jit.trace gives"), (False, "Script it")]
)
def test_refusal_names_a_cure_that_works(traces, cure):
    class Branches(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    samples = [(torch.ones(3),), (torch.ones(2) * (1 if traces else -1),)]
    with pytest.raises(recfuse.ExportError, match=cure):
        recfuse.optimize(Branches(), samples)


class LargestOfBags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(20, 8, mode="max")

    def forward(self, ids, offsets):
        return self.bags(ids, offsets).tanh()


def test_trying_an_empty_batch_gives_torch_no_ids_without_bags():
    model, request = LargestOfBags().eval(), (torch.randint(20, (9,)), torch.tensor([0, 2, 7]))
    with torch.no_grad():
        assert_equal(recfuse.Predictor(model, [request])(*request), model(*request), exact=False)
