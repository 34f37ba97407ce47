"""Writes a tiny rewritten model for each op, with its original's answers.

    python make.py FOLDER OP [OP ...]

Run it for the ops that are new or changed in a format version. Released files never change.
"""

import sys
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import torch
from torch import nn

import recfuse

PROGRAMS = {
    "offsets": 'return [torch.ops.fbgemm.asynchronous_complete_cumsum(r["lengths"].long()), torch.ops.fbgemm.asynchronous_exclusive_cumsum(r["ids"])]',
    "regroup": 'return torch.cat([r["x"][:, 2:4], r["x"][:1].tile(2, 1)], 1).half().split([1, 5], 1)',
    "regroup_by_keys": 'return torch.ops.fbgemm.regroup_keyed_tensor([r["x"]], [["a", str(r["ids"].numel())]], [[1, 3]], [["3", "a"]])',
    "permute_jagged": 'lengths, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data(self.order, r["lengths"].view(2, -1), r["ids"])\n  return [lengths, ids]',
    "gather_ranges": 'return list(torch.ops.fb.gather_ranges(r["ids"], torch.ops.fb.clip_ranges(r["lengths"].view(1, 1, 2), 1)))',
    "pooled_lookup": 'return [torch.cat([torch.embedding(self.table, r["ids"]), torch.embedding_bag(self.table, r["ids"], r["ids"].sort()[0], False, 1)[0]], 1)]',
    "dict_values": 'return [torch.cat([r["ids"], r["lengths"], r["ids"], r["ids"]])]',
    "quantized_lookup": """lengths = r["lengths"].tile(int(r["one"]))
  assert len(lengths) == 2
  offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).long()
  torch.ops.fbgemm.bounds_check_indices(torch.tensor([3]), r["ids"], offsets, 1, self.warning)
  layout = torch.tensor([3]).int(), torch.tensor([0]), torch.tensor([2]).to(torch.uint8), torch.tensor([0, 4]).int()
  lookup = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function
  return [lookup(self.rows, self.rows, *layout, 4, 0, 0, 4, 0, 0, r["ids"], offsets, 0, None)]""",
    "quantized_lookup-tiled": """count = int(r["two"])
  ids = torch.cat([r["ids"][:1].tile([count]), r["ids"]])
  offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.cat([r["lengths"][:1].tile([count]), r["lengths"]]))
  layout = torch.tensor([3, 3]).int(), torch.tensor([0, 0]), torch.tensor([2, 2]).to(torch.uint8), torch.tensor([0, 4, 8]).int()
  lookup = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function
  return [lookup(self.rows, self.rows, *layout, 8, 0, 0, 4, 0, 0, ids, offsets, 0, None)]""",
    "table_rows": """offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(r["lengths"]).long()
  torch.ops.fbgemm.bounds_check_indices(torch.tensor([3]), r["ids"], offsets, 1, self.warning)
  layout = torch.tensor([3]).int(), torch.tensor([0]), torch.tensor([2]).to(torch.uint8), torch.tensor([0, 4]).int()
  lookup = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function
  return [lookup(self.rows, self.rows, *layout, 4, 0, 0, 4, 0, 0, r["ids"], offsets, 2, None, 0).flip(0)]""",
    "row_program-ids": """slots = self.order[torch.bucketize(r["ids"] // 2, self.order[:1])]
  offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(r["lengths"])
  clicks = torch.ops.fbgemm.jagged_to_padded_dense(torch.embedding(self.table, slots), [offsets], [int(r["lengths"].max())])
  clicks = torch.nn.functional.pad(clicks, [0, 0, 0, 4 - clicks.size(1)]).transpose(0, 1)
  return [torch.segment_reduce(clicks, "sum", lengths=torch.tensor([1, 3]))]""",
    "current_weights": 'return [r["x"][:, :2] @ (self.table * 0.5).sum([0], True).t() + int(self.order[0])]',
    "row_program": """ids = r["ids"].tile([int(r["one"])])
  offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(r["lengths"])
  clicks = torch.ops.fbgemm.jagged_to_padded_dense(torch.embedding(self.table, ids), [offsets], [int(r["lengths"].max())])
  return [torch.nn.functional.linear(clicks * r["x"][:, torch.tensor([3, 1])].unsqueeze(1), self.table).relu_().sum(1)]""",
    "row_program-exact": 'return [torch.embedding(self.table, r["x"].long() % 3).flatten(1) * (r["x"] > 2).sum(1, True)]',
    "element_counts": """ids = torch.cat([r["ids"], r["ids"]])
  offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(r["lengths"] * 2).long()
  _, later = ids.split([r["ids"].numel(), r["ids"].numel()])
  torch.ops.fbgemm.bounds_check_indices(torch.tensor([3]), ids, offsets, 2, self.warning)
  return [later * 2]""",
    "grouped_lookups": 'return [torch.embedding(self.table, r["x"][:, :1].clamp(0, 2).long()).sum(1) + torch.embedding_bag(self.table, r["ids"], r["ids"][1:], False, 2)[0]]',
    "packed_gru": 'return list(torch.ops.recfuse.packed_gru(r["x"].unsqueeze(2).double(), r["lengths"].long().clamp(1, 4), r["x"][:, :1].unsqueeze(0).double() * 0, [self.table[:, :1].double() * 0, self.table[:, 1:].double() * 0], False, 1, False, True, 2.0, -1))',
    "packed_lstm": 'start = r["x"][:, :1].unsqueeze(0).double() * 0\n  return list(torch.ops.recfuse.packed_lstm(r["x"].unsqueeze(2).double(), r["lengths"].long().clamp(1, 4), [start, start], [torch.zeros([4, 1]).double(), torch.zeros([4, 1]).double()], False, 1, False, True, 2.0, -1))',
    "call_method": 'return [r["x"] + self.counter.increment()]',
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(6.0).view(3, 2)
        self.order = torch.tensor([1, 0], dtype=torch.int32)
        self.rows = torch.arange(30, 54, dtype=torch.uint8)
        self.warning = torch.zeros(1, dtype=torch.int64)
        self.counter = torch.classes.fbgemm.AtomicCounter()


def original(name):
    model = torch.jit._recursive.create_script_module(Model(), lambda _: [], share_types=False)
    model.define(f"def forward(self, r: Dict[str, Tensor]):\n  {PROGRAMS[name]}\n")
    return model


def main(folder, names):
    torch.ops.load_library(str(recfuse.fb_library_path()))
    request = {
        "x": torch.arange(8.0).view(2, 4),
        "lengths": torch.tensor([1, 2], dtype=torch.int32),
        "ids": torch.tensor([2, 0, 1]),
        "one": torch.tensor(1),
        "two": torch.tensor(2),
    }
    folder.mkdir()
    answers = {}
    for name in names:
        model = original(name)
        fast = recfuse.optimize(model, [(request,)], exact=name.endswith("-exact"))
        fast.save(folder / f"{name}.pt")
        answers[name] = model(request)
    torch.save({"request": request, "answers": answers}, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
