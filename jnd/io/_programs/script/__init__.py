"""TorchScript archives, whose code is interpreted."""
