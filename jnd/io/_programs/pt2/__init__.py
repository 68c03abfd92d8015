"""Programs from `torch.export`, in .pt2 archives."""
