"""Autocast regions and dynamically quantised layers."""

import warnings

import pytest

from tests.io.programs.saving import FORMS, assert_same_outputs, reopen, run
from tests.support.reference import randn, torch

T = torch.nn


class Regions(T.Module):
    def __init__(self):
        super().__init__()
        self.fc = T.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            narrow = self.fc(x)
            loss = T.functional.mse_loss(narrow, x)
            with torch.autocast("cpu", enabled=False):
                off = self.fc(x)
        with torch.autocast("cuda", dtype=torch.float16):
            elsewhere = self.fc(x)
        return narrow, loss, off, elsewhere


@pytest.mark.filterwarnings("ignore:.*(CUDA|cuda)")
@pytest.mark.parametrize("form", ["export", "trace", "script"])
def test_autocast(form):
    module, x = Regions(), torch.tensor(randn(3, 4))
    ours, theirs = run(reopen(module, [x], form), x), module(x)
    assert [f"torch.{y.dtype}" for y in ours] == [str(y.dtype) for y in theirs]
    assert_same_outputs(
        [y.astype("float32") for y in ours[:2]], [y.float() for y in theirs[:2]], 2e-2
    )
    assert_same_outputs(ours[2:], theirs[2:], 1e-5)


@pytest.mark.parametrize("form", FORMS[2:5])
@pytest.mark.parametrize("kind", ["default", "per_channel", "float16"])
def test_dynamically_quantised_linear_layers(form, kind):
    torch.manual_seed(0)
    plain = T.Sequential(T.Linear(8, 16), T.ReLU(), T.Linear(16, 4, bias=False)).eval()
    with warnings.catch_warnings(action="ignore"):
        settings = {T.Linear: getattr(torch.ao.quantization, f"{kind}_dynamic_qconfig")}
        module = torch.ao.quantization.quantize_dynamic(plain, settings)
    model = reopen(module, [torch.ones(5, 8)], form)
    for x in torch.tensor(randn(3, 5, 8)) * torch.tensor([0, 1, 30])[:, None, None]:
        assert_same_outputs(run(model, x), module(x), 1e-5)
