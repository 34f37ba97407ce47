"""Lowers what torch.export makes to TorchScript, node by node, so one set of passes serves both."""
