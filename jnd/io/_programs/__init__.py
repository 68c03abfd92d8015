"""Running saved models: .pt2, TorchScript and ChAI, over one table of aten ops."""
