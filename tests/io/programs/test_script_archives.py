"""TorchScript archives that are more than a network, and files that are taken for one."""

from io import BytesIO

import jax
import numpy as np
import pytest

from jnd import io, nn
from tests.io.helpers import refused, written
from tests.io.programs.saving import save
from tests.support.reference import torch


class Words(torch.nn.Module):
    def forward(self, numbers: tuple[float, int], words: list[str]):
        return numbers[0] * numbers[1], [word[1:] for word in words]


class WithoutForward(torch.nn.Module):
    @torch.jit.export
    def swap(self, batch: dict[str, torch.Tensor]):
        return batch["b"], batch["a"]


def test_numbers_and_strings():
    model = io.load_model(BytesIO(save(Words(), (), "script")))
    assert model((1.5, 4), ["cat", "crow"]) == Words()((1.5, 4), ["cat", "crow"])


def test_a_method_other_than_forward():
    data = save(WithoutForward(), (), "script")
    with pytest.raises(io.LoadError, match="method= one of 'swap'"):
        io.load_model(BytesIO(data))
    swapped = io.load_model(BytesIO(data), method="swap")({"a": np.ones(1), "b": np.zeros(2)})
    assert [x.tolist() for x in swapped] == [[0, 0], [1]]


def test_programs_and_checkpoints_point_to_the_other_function():
    refused(save(Words(), (), "script"), "TorchScript.*io.load_model")
    with pytest.raises(io.LoadError, match=r"io\.load\b"):
        io.load_model(BytesIO(written(lambda file: torch.save({"w": torch.ones(1)}, file))))


class Streaming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.steps = torch.zeros(1), torch.tensor(0)
        self.register_buffer("peak", torch.zeros(1))

    def forward(self, x):
        self.total, self.steps = self.total + x, self.steps + 1
        self.peak.copy_(self.peak.maximum(x))
        return self.total / self.steps + self.peak


def test_run_keeps_the_state_of_a_streaming_model():
    module = Streaming()
    model = io.load_model(BytesIO(save(module, (), "script")))
    with pytest.raises(ValueError, match=r"nn\.run"):
        model(np.ones(1, "f"))
    for x in np.float32([[1], [5], [3]]):
        y, model = jax.jit(nn.run)(model, x)
        assert y.item() == module(torch.tensor(x)).item()
