"""Rewritten models on a GPU. This needs only torch and the libraries, so it uses unittest."""

import io
import os
import subprocess
import sys
import unittest
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.jit._recursive import wrap_cpp_module

from support.gpu_path import gpu_path_of

BUILD = Path(os.environ.get("RECFUSE_BUILD_DIR", Path(__file__).parents[2] / "build"))
torch.ops.load_library(str(BUILD / "lib" / "librecfuse_testing.so"))
needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "this machine has no GPU")
ROWS, FEATURES = 50, 6


class Bags(nn.Module):
    """Each feature scans its lengths and pools, as in `offsets_tail`."""

    op = "recfuse::pooled_lookup_1"

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(ROWS, 16, mode="sum", include_last_offset=True) for _ in range(FEATURES)
        )
        self.head = nn.Linear(16 * FEATURES + 13, 1)

    def forward(self, request: dict[str, Tensor]):
        pooled = [request["dense"]]
        for i, table in enumerate(self.tables):
            offsets = nn.functional.pad(request[f"lengths{i}"].cumsum(0), [1, 0])
            pooled.append(table(request[f"ids{i}"], offsets))
        return self.head(torch.cat(pooled, 1))

    @staticmethod
    def request(batch):
        request = {"dense": torch.randn(batch, 13)}
        for i in range(FEATURES):
            # As many ids each time, which a captured graph needs.
            request[f"lengths{i}"] = (torch.arange(batch) % 4)[torch.randperm(batch)]
            request[f"ids{i}"] = torch.randint(ROWS, (int(request[f"lengths{i}"].sum()),))
        return request


class Fields(nn.Module):
    """Ids among the columns of a float matrix, and a history that is pooled by its maximum."""

    op = f"recfuse::grouped_lookups_{FEATURES + 1}"

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, 8) for _ in range(FEATURES))
        self.history = nn.EmbeddingBag(ROWS, 8, mode="max", padding_idx=0)
        self.head = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.ReLU())

    def forward(self, request: dict[str, Tensor]):
        rows = [self.history(request["history"]).unsqueeze(1)]
        for i, table in enumerate(self.tables):
            rows.append(table(request["fields"][:, i : i + 1].long()))
        return self.head(torch.cat(rows, 1).sum(1))

    @staticmethod
    def request(batch):
        fields = torch.randint(ROWS, (batch, FEATURES)).float()
        return {"fields": fields, "history": torch.randint(4, (batch, 5))}


def on_gpu(request):
    return {key: each.cuda() for key, each in request.items()}


class WholeModels(unittest.TestCase):
    def each_model(self, device):
        for kind in (Bags, Fields):
            torch.manual_seed(0)
            model, file = torch.jit.script(kind().eval()), io.BytesIO()
            samples = tuple((kind.request(batch),) for batch in (8, 3))
            made = torch.ops.recfuse_testing.optimize(model._c, samples)
            fast = made if isinstance(made, nn.Module) else wrap_cpp_module(made)
            torch.jit.save(fast, file)
            yield kind, model, torch.jit.load(io.BytesIO(file.getvalue()), map_location=device)

    def assert_close(self, answer, expected):
        torch.testing.assert_close(answer.cpu(), expected, rtol=1e-4, atol=1e-4)

    def test_the_path_for_a_gpu_is_fused_and_right_on_the_cpu(self):
        for kind, model, fast in self.each_model("cpu"):
            path, kinds = gpu_path_of(fast)
            self.assertIn(kind.op, kinds)
            self.assertFalse([each for each in kinds if each.startswith("aten::embedding")])
            request = kind.request(5)
            self.assert_close(path(request), model(request))

    @needs_gpu
    def test_answers_on_a_side_stream(self):
        for kind, model, fast in self.each_model("cuda"):
            with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
                for request in map(kind.request, (1, 700, 32)):
                    self.assert_close(fast(on_gpu(request)), model(request))

    @needs_gpu
    def test_capture_after_one_call(self):
        for kind, model, fast in self.each_model("cuda"):
            inputs, graph = on_gpu(kind.request(32)), torch.cuda.CUDAGraph()
            with torch.inference_mode(), torch.jit.optimized_execution(False):
                fast(inputs)
                with torch.cuda.graph(graph):
                    answer = fast(inputs)
                request = kind.request(32)
                for key, each in request.items():
                    inputs[key].copy_(each)
                graph.replay()
                self.assert_close(answer, model(request))

    @needs_gpu
    def test_bad_id_traps_and_names_its_cause(self):
        # After a trap, a process can no longer use the GPU.
        child = subprocess.run(
            [sys.executable, __file__, "--bad-id"], capture_output=True, text=True, check=False
        )
        self.assertIn("an id is out of range in feature", child.stdout + child.stderr)
        self.assertIn("device-side assert", child.stderr)
        self.assertEqual(child.returncode, 1)


def serve_bad_id():
    kind, _, fast = next(WholeModels().each_model("cuda"))
    request = kind.request(8)
    request["ids3"][0] = ROWS
    with torch.inference_mode():
        fast(on_gpu(request)).cpu()


if __name__ == "__main__":
    if "--bad-id" in sys.argv:
        serve_bad_id()
    else:
        unittest.main()
