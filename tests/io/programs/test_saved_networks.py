"""Whole networks, saved by torch in every form."""

from io import BytesIO

import numpy as np
import pytest

from jnd import io, nn
from tests.io.helpers import run_python, unzipped
from tests.io.programs.saving import (
    FORMS,
    arrays,
    assert_same_gradients,
    assert_same_outputs,
    reopen,
    run,
    save,
)
from tests.support import torch_models
from tests.support.reference import assert_close, torch

NETWORKS = {
    "mobile": (torch_models.mobile_net, lambda: torch.randn(2, 3, 12, 12)),
    "unet": (torch_models.UNet, lambda: torch.randn(2, 3, 9, 11)),
    "recurrent": (torch_models.Recurrent, lambda: torch.randint(10, (2, 3))),
    "encoder": (torch_models.encoder, lambda: torch.randn(2, 5, 8)),
    "generator": (torch_models.generator, lambda: torch.randn(2, 3, 5, 6)),
}
# The quick run has each form and each network, but not every pair.
QUICK = {
    "mobile": ("decomposed", "frozen trace"),
    "unet": ("export", "trace", "script"),
    "recurrent": ("export", "script"),
    "encoder": ("export", "frozen script"),
    "generator": ("export",),
}


def case(name, form):
    quick = form in QUICK[name]
    return pytest.param(name, form, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "form"), [case(n, f) for n in NETWORKS for f in FORMS])
def test_outputs_and_gradients(name, form):
    torch.manual_seed(0)
    make, example = NETWORKS[name]
    module, x = make(), example()
    module(x)  # Moves the running statistics.
    model = reopen(module.eval(), [x], form)
    assert_same_gradients(model, module, x)
    if "frozen" not in form:
        assert list(nn.state_dict(model)) == list(module.state_dict())
        assert list(nn.state_dict(nn.parameters(model))) == list(dict(module.named_parameters()))


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch_models.encoder()
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, padding, causal):
        y = self.encoder(x, src_key_padding_mask=padding)
        y = y + self.encoder(x, mask=causal, is_causal=False)
        y, weights = self.attention(y, y, y, key_padding_mask=padding)
        assert weights is not None
        return y.masked_fill(padding[..., None], 0.0), weights[0]


@pytest.mark.parametrize("form", ["export", "trace", "script", "frozen script"])
def test_masks_and_the_fused_paths_of_inference(form):
    torch.manual_seed(0)
    module, x = Masked().eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    args = x, padding, torch.nn.Transformer.generate_square_subsequent_mask(5)
    with torch.no_grad():
        data = save(module, args, form)
        assert_same_outputs(run(io.load_model(BytesIO(data)), *args), module(*args))
    if form == "trace":
        records = b"".join(unzipped(data).values())
        assert all(op in records for op in (b"_layer_fwd", b"_native_multi_head", b"_nested_"))


@pytest.mark.parametrize("form", ["export", "script"])
def test_no_torch_is_imported(form, tmp_path):
    module, x = torch_models.mobile_net().eval(), torch.randn(1, 3, 8, 8)
    (tmp_path / "model").write_bytes(save(module, [x], form))
    np.save(tmp_path / "x.npy", x.numpy())
    code = """
import sys, jax
from jnd import io
folder = sys.argv[1]
io.save(folder + "/y.npy", jax.jit(io.load_model(folder + "/model"))(io.load(folder + "/x.npy")))
assert "torch" not in sys.modules
"""
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert_close(np.load(tmp_path / "y.npy"), module(x))


def downloaded(fetch, repository, *args):
    try:
        return fetch(repository, *args)
    except OSError as error:
        pytest.skip(f"{repository} could not be downloaded: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_resnet18_with_real_weights(form):
    hub = pytest.importorskip("huggingface_hub")
    file = downloaded(hub.hf_hub_download, "timm/resnet18.a1_in1k", "model.safetensors")
    module = torch_models.resnet18()
    module.load_state_dict({k: torch.tensor(np.array(v)) for k, v in io.load(file).items()})
    x = torch.randn(1, 3, 96, 96, generator=torch.manual_seed(0))
    assert_same_gradients(reopen(module, [x], form), module, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    ],
)
def test_transformers(repository, kind):
    transformers = pytest.importorskip("transformers")
    module = downloaded(getattr(transformers, kind).from_pretrained, repository).eval()
    module.config.use_cache = False
    torch.manual_seed(0)
    x = torch.randint(50000, (1, 12)) if "LM" in kind else torch.randn(1, 3, 224, 224)
    model = reopen(module, [x], "export")
    assert_close(run(model, arrays(x))["logits"], module(x).logits, 1e-3)
    assert nn.state_dict(model).keys() == module.state_dict().keys()
