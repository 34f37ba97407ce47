"""The fast path for a GPU, run on the CPU. Its kernels are tested in test/ops."""

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, assert_same_outcome, reloaded, run
from support.gpu_path import gpu_path_of
from support.rewriting import without_methods

# Each waits for the device.
READS_BACK = {"aten::item", "aten::Int", "aten::Bool", "prim::tolist", "aten::cpu", "aten::nonzero"}


@pytest.mark.parametrize("name", ["towers", "offsets_tail"])
def test_nothing_is_read_back(workload_file, name):
    model = torch.jit.load(workload_file(name))
    requests = torch.load(workload_file(name).with_suffix(".requests.pt"))
    path, kinds = gpu_path_of(recfuse.optimize(model, requests))
    assert not READS_BACK.intersection(kinds)
    assert not [kind for kind in kinds if kind.startswith(("fbgemm::", "aten::embedding"))]
    torch.testing.assert_close(path(*requests[0]), model(*requests[0]))


def with_tables(body):
    holder = nn.Module()
    holder.a, holder.b = torch.randn(9, 4), torch.randn(9, 4)
    model = without_methods(holder.eval())
    model.define(f"def forward(self, x: Tensor):\n  {body}\n")
    return model


FIRST = "first = torch.embedding(self.a, x[:, :2].long()).sum(1)\n  "
CASES = {
    "independent": ("return first + torch.embedding(self.b, x[:, 2].long())", [2]),
    "ids from a lookup": (
        "return torch.embedding(self.b, (first > 0).long()).sum(1) + first",
        [1, 1],
    ),
    "ids written between": (
        "x.clamp_(0, 1)\n  return first + torch.embedding(self.b, x[:, 2:].long()).sum(1)",
        [1, 1],
    ),
    "cast, then written": (
        "ids = x.long()\n  ids.zero_()\n  return first + torch.embedding(self.b, ids).sum(1)",
        [1, 1],
    ),
    "cast with two users": (
        "ids = x.long()\n  return first + torch.embedding(self.b, ids).sum(1) + ids.sum()",
        [2],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_lookups_are_grouped_where_their_ids_can_be_had(case):
    body, sizes = CASES[case]
    model, x = with_tables(FIRST + body), torch.rand(5, 3) * 9
    path, kinds = gpu_path_of(reloaded(recfuse.optimize(model, [(x.clone(),)], exact=True)))
    prefix = "recfuse::grouped_lookups_"
    assert [int(kind.removeprefix(prefix)) for kind in kinds if prefix in kind] == sizes
    assert_equal(path(x.clone()), model(x.clone()))
    assert_same_outcome(run(path, (x + 9,)), run(model, (x + 9,)), True)


class Pinned(nn.Module):
    def forward(self, x: Tensor):
        return x.to(torch.device("cpu")) + 1


def test_model_that_names_the_cpu_gets_a_remark():
    remarks = recfuse.explain(torch.jit.script(Pinned().eval()), [(torch.ones(2),)])["remarks"]
    (remark,) = [each for each in remarks if "names the CPU" in each["message"]]
    assert "x.to(" in remark["source"]
