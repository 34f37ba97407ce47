"""A DIN whose history arrives padded with the id 0, to whatever length the caller chose."""

import torch
from torch import Tensor, nn


class PaddedDin(nn.Module):
    def __init__(self, width: int = 16, dense: int = 16, rows: int = 1000) -> None:
        super().__init__()
        self.dense, self.rows = dense, rows
        self.items = nn.Embedding(rows, width)
        self.attend = nn.Sequential(nn.Linear(4 * width, 64), nn.ReLU(), nn.Linear(64, 1))
        self.top = nn.Linear(2 * width + dense, 1)

    def forward(self, x: Tensor, item: Tensor, history: Tensor) -> Tensor:
        x, query, keys = x.clamp(-5, 5), self.items(item), self.items(history)
        each = query.unsqueeze(1).expand_as(keys)
        scores = self.attend(torch.cat([each, keys, each - keys, each * keys], -1)).squeeze(-1)
        shares = scores.masked_fill(history == 0, -1e9).softmax(1)
        return self.top(torch.cat([x, query, (shares.unsqueeze(-1) * keys).sum(1)], 1))

    def request(self, batch: int, steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """The first history is full, as where a batch is padded to its longest."""
        lengths = torch.randint(steps + 1, (batch, 1))
        lengths[:1] = steps
        history = torch.randint(1, self.rows, (batch, steps)) * (torch.arange(steps) < lengths)
        return torch.randn(batch, self.dense), torch.randint(self.rows, (batch,)), history
