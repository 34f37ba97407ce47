"""Requests for a model that takes one matrix."""

import torch

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])
SAMPLES = [(X,)]
UNLIKE = [(-X,), (X[:0],), (X[0],), (X.long(),), (X.t(),), (X.repeat(9, 2),)]
