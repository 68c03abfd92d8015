"""A torch module in a line."""

from tests.support.reference import torch


class Net(torch.nn.Module):
    """`function(self, x)` as a module that has a linear layer `fc`, and these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.fc = function, torch.nn.Linear(3, 3)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)
