"""A small DIN whose history arrives jagged, and is padded to the longest."""

import torch
from torch import Tensor, nn

ROWS, WIDTH = 30, 8


class JaggedDin(nn.Module):
    """With `one_user`, a request has one history, which meets each item."""

    one_user: torch.jit.Final[bool]

    def __init__(self, one_user=False, hidden=20):
        super().__init__()
        self.one_user = one_user
        self.items = nn.Embedding(ROWS, WIDTH)
        self.attend = nn.Sequential(nn.Linear(3 * WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.top = nn.Sequential(nn.Linear(2 * WIDTH, 17), nn.ReLU(), nn.Linear(17, 1))

    def forward(self, item: Tensor, ids: Tensor, lengths: Tensor):
        steps = int(lengths.max().item())
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        keys = torch.ops.fbgemm.jagged_to_padded_dense(self.items(ids), [offsets], [steps], 0.0)
        if self.one_user:
            keys, lengths = keys.tile(item.size(0), 1, 1), lengths.tile(item.size(0))
        query = self.items(item)
        each = query.unsqueeze(1).expand(-1, steps, -1)
        scores = self.attend(torch.cat([each, keys, each - keys], -1)).squeeze(2)
        shares = scores.masked_fill(torch.arange(steps) >= lengths.unsqueeze(1), -1e9).softmax(1)
        return self.top(torch.cat([query, (shares.unsqueeze(1) @ keys).squeeze(1)], 1))

    def request(self, batch, longest):
        lengths = torch.randint(longest + 1, (1 if self.one_user else batch,))
        lengths[:1] = longest
        return torch.randint(ROWS, (batch,)), torch.randint(ROWS, (int(lengths.sum()),)), lengths
