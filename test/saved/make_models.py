"""Writes small whole models, rewritten, each with requests and its original's answers.

    python -m saved.make_models FOLDER [int8]

Run it with the release of a format version. Released files never change.
"""

import sys
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import torch
from torch import Tensor, nn

import recfuse
from support.jagged_din import JaggedDin
from support.rewriting import without_methods
from tools.models.padded_din import PaddedDin
from tools.models.public_models import randomize

# Batches and lengths of histories.
SAMPLES = ((4, 10), (7, 6))
REQUESTS = ((4, 10), (1, 5), (2, 1), (1, 1), (3, 0), (1, 0), (8, 8), (33, 17), (2, 300))


class DeepFm(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.factors = nn.Embedding(60, 1), nn.Embedding(60, 8)
        self.register_buffer("starts", torch.arange(6) * 10)
        self.deep = nn.Sequential(
            *(nn.Linear(6 * 8 + 3, 33), nn.BatchNorm1d(33), nn.ReLU()),
            *(nn.Linear(33, 9), nn.BatchNorm1d(9), nn.ReLU()),
            nn.Linear(9, 1),
        )

    def forward(self, x: Tensor, ids: Tensor):
        ids = ids + self.starts
        fields = self.factors(ids)
        pairs = 0.5 * (fields.sum(1).pow(2) - fields.pow(2).sum(1)).sum(1, keepdim=True)
        deep = self.deep(torch.cat([fields.flatten(1), x], 1))
        return (self.wide(ids).sum(1) + pairs + deep).sigmoid()

    def request(self, batch, _steps):
        return torch.randn(batch, 3), torch.randint(10, (batch, 6))


MODELS = {
    "padded_din": lambda: PaddedDin(width=8, dense=5, rows=30),
    "jagged_din": JaggedDin,
    "one_user": lambda: JaggedDin(one_user=True),
    "deepfm": DeepFm,
}


@torch.no_grad()
def main(folder):
    folder.mkdir()
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model = make().eval()
        if name == "deepfm":
            randomize(model)
        samples = [model.request(*sizes) for sizes in SAMPLES]
        recfuse.optimize(torch.jit.script(model), samples).save(folder / f"{name}.pt")
        # The longest of no lengths is an error.
        shapes = REQUESTS if name == "jagged_din" else (*REQUESTS, (0, 4))
        requests = [model.request(*sizes) for sizes in shapes]
        torch.save([(each, model(*each)) for each in requests], folder / f"{name}.expected.pt")


@torch.no_grad()
def write_rounded(folder):
    folder.mkdir()
    torch.manual_seed(0)
    layer, request = nn.Module(), torch.randn(100, 64)
    layer.weight = torch.randn(32, 64) / 16
    model = without_methods(layer.eval())
    model.define("def forward(self, x):\n  return torch.nn.functional.linear(x, self.weight)\n")
    recfuse.optimize(model, [(request,)], precision="int8", tolerance=0.05).save(folder / "int8.pt")
    torch.save((request[:5].clone(), model(request[:5])), folder / "expected.pt")


if __name__ == "__main__":
    (write_rounded if sys.argv[2:] == ["int8"] else main)(Path(sys.argv[1]))
