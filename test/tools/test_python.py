"""The Python package: its functions, RegroupAsDict, and the ops as torch.compile sees them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn
from torchrec import DataType, KeyedTensor
from torchrec.fx import symbolic_trace
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.modules.utils import reset_module_states_post_sharding

import recfuse
from recfuse_command import check_torch
from support.answers import assert_equal
from support.rewriting import as_module

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU"),
    ),
]
# "b" is used three times, and "d" not at all.
GROUPS = [["b", "c", "b"], ["a", "b"]]


class Towers(nn.Module):
    def __init__(self, regroup, **options):
        super().__init__()
        self.regroup = regroup(GROUPS, ["user", "item"], **options)

    def forward(self, first: Tensor, second: Tensor):
        return self.regroup(
            [KeyedTensor(["a", "b"], [3, 8], first), KeyedTensor(["c", "d"], [5, 1], second)]
        )


def inputs(batch, device="cpu"):
    return tuple(torch.randn(batch, width).to(device).requires_grad_() for width in (11, 6))


def values_and_gradients(model, arguments):
    results = model(*arguments)
    weights = [torch.arange(each.numel()).view_as(each).to(each) for each in results.values()]
    return results, torch.autograd.grad(list(results.values()), arguments, weights)


def assert_like_torchrec(model, device="cpu", **options):
    for batch in (4, 9, 2):
        arguments = inputs(batch, device)
        on_cpu = [each.detach().cpu().requires_grad_() for each in arguments]
        expected = values_and_gradients(Towers(KTRegroupAsDict, **options), on_cpu)
        expected[1][1][:, 5] = 0  # FBGEMM leaves the gradient of the omitted feature unset
        torch.testing.assert_close(
            values_and_gradients(model, arguments), expected, check_device=False, rtol=0, atol=0
        )


def warmed_up(model):
    model(*inputs(3))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"emb_dtype": DataType.FP16}], ids=["float32", "cast"])
def test_regroup_as_dict_matches_torchrec(device, options):
    assert_like_torchrec(Towers(recfuse.RegroupAsDict, **options), device, **options)


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.script(warmed_up(model)),
        lambda model: symbolic_trace(warmed_up(model)),
        symbolic_trace,
        lambda model: torch.export.export(
            model, inputs(5), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2
        ).module(),
        lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda model: torch.compile(warmed_up(model), fullgraph=True, backend="aot_eager"),
    ],
    ids=["script", "script warm", "fx warm", "fx", "export", "compile", "compile warm"],
)
def test_regroup_as_dict_converts(convert):
    assert_like_torchrec(convert(Towers(recfuse.RegroupAsDict)))


def test_regroup_as_dict_traced_by_itself_and_scripted():
    keyed = [KeyedTensor(["a", "b", "c"], [1, 2, 1], torch.randn(3, 4))]
    scripted = torch.jit.script(torch.fx.symbolic_trace(recfuse.RegroupAsDict(GROUPS, ["x", "y"])))
    assert_equal(scripted(keyed), KTRegroupAsDict(GROUPS, ["x", "y"])(keyed))


def test_regroup_as_dict_plans_anew_after_sharding():
    model = nn.Sequential(recfuse.RegroupAsDict(GROUPS, ["x", "y"]))
    model([KeyedTensor(["a", "b", "c"], [2, 2, 2], torch.randn(3, 6))])
    reset_module_states_post_sharding(model)
    keyed = [KeyedTensor(["c", "a", "b"], [2, 2, 2], torch.randn(3, 6))]
    assert_equal(model(keyed), KTRegroupAsDict(GROUPS, ["x", "y"])(keyed))


def test_export_has_static_widths_and_the_cast_dtype():
    model = Towers(recfuse.RegroupAsDict, emb_dtype=torch.float16)
    graph = torch.export.export(
        model, inputs(5), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2
    ).graph
    traced = [node.meta["val"] for node in graph.output_node().args[0]]
    assert [(each.dtype, each.size(1)) for each in traced] == [
        (torch.float16, 21),
        (torch.float16, 11),
    ]
    assert all(isinstance(each.size(0), torch.SymInt) for each in traced)


def test_regroup_as_dict_along_rows_and_its_errors():
    keyed = [KeyedTensor(["a", "b", "c"], [1, 2, 1], torch.randn(4, 3), key_dim=0)]
    assert_equal(
        recfuse.RegroupAsDict(GROUPS, ["x", "y"])(keyed), KTRegroupAsDict(GROUPS, ["x", "y"])(keyed)
    )
    with pytest.raises(RuntimeError, match="no input has the key 'z'"):
        recfuse.RegroupAsDict([["z"]], ["x"])(keyed)
    with pytest.raises(ValueError, match="2 groups and 1 keys"):
        recfuse.RegroupAsDict(GROUPS, ["x"])


LENGTHS, IDS = torch.tensor([[1, 2], [0, 1]]), torch.tensor([0, 2, 1, 1])
ORDER = torch.tensor([1, 0, 1], dtype=torch.int32)
CALLS = {
    "regroup": (
        torch.ops.recfuse.regroup_plan([["a", "b"]], [[3, 8]], [["b", "a", "b"], ["a"]]),
        [inputs(4)[0]],
    ),
    "offsets": ("v1 2 0 0 4 -1 1 0 -1 3", [LENGTHS.int(), IDS]),
    "permute_jagged": ("v1 0 0 1 1 0 1 0 0 -1 -1", ORDER, [LENGTHS], [IDS], [torch.rand(4)]),
    "gather_ranges": ("v1 3 1 0 1 -1 -1", IDS, LENGTHS.view(1, 2, 2), 1),
    "pooled_lookup": (
        "v1 1 0 0 0 -1 -1 2 0 0 1 0 1 0 0 0 1:f -1 0 1 5 1 1 0 -1 1 1 0 0 5",
        [torch.randn(3, 5)],
        [IDS, LENGTHS],
    ),
    "grouped_lookups": (
        "v1 2 3 0 1 0 0 0 1:f 2 0 0 1 0 1 2 1:g",
        [torch.randn(3, 5)],
        [LENGTHS.float(), IDS, torch.tensor([0, 1, 4])],
    ),
    "regroup_by_keys": ([inputs(4)[0].detach()], [["a", "b"]], [[3, 8]], [["b"], ["a"]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    outcomes = torch.library.opcheck(getattr(torch.ops.recfuse, name).default, CALLS[name])
    assert set(outcomes.values()) == {"SUCCESS"}


def swap(self, x: Tensor, extra: dict[str, list[int]]):
    return torch.cat([x[:, 2:4], x[:, 0:2]], 1) + len(extra)


def test_functions_take_modules_and_paths(tmp_path):
    model, request = as_module(swap), (torch.randn(3, 4), {})
    module = recfuse.optimize(model, example_inputs=[request])
    assert isinstance(module, torch.jit.ScriptModule)
    model.save(tmp_path / "model.pt")
    assert recfuse.verify(tmp_path / "model.pt", module, [request], exact=True)["ok"]
    assert (
        recfuse.profile(model, module, inputs=request, seconds=0, html=tmp_path / "page.html")[
            "speedup"
        ]
        > 0
    )
    assert "fuse_regroup" in (tmp_path / "page.html").read_text()
    with pytest.raises(TypeError, match=r"torch\.jit\.script"):
        recfuse.optimize(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="request 0 does not fit forward"):
        recfuse.optimize(model, [(1, 2)])


def test_predictor_serves_threads():
    model = as_module(swap)
    predictor = recfuse.Predictor(model)
    requests = [(torch.randn(batch, 4), {"k": [1]}) for batch in range(64)]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(
            list(pool.map(lambda request: predictor(*request), requests)),
            [model(*request) for request in requests],
        )
    assert predictor.engine == "Static Runtime"


def test_another_torch_is_named_with_the_cure():
    with pytest.raises(
        ImportError, match=r"built for torch 2\.\d+.*but torch 2.0.1\+cpu is installed.*rebuild"
    ):
        check_torch("2.0.1+cpu")
