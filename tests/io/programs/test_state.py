"""What a saved model writes to itself is there at its next call."""

import copy
import importlib.util
import pickle
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from jnd import io, nn
from tests.io.programs.saving import assert_same_gradients, reopen
from tests.support.reference import assert_close, randn, torch

T = torch.nn


def streamed(model, chunks, *settings, step=nn.run):
    outputs = []
    for chunk in chunks:
        y, model = step(model, chunk, *settings)
        outputs.append(np.asarray(y))
    return np.stack(outputs), model


def scanned(model, chunks, *settings):
    return jax.lax.scan(lambda m, x: nn.run(m, x, *settings)[::-1], model, chunks)[1]


def in_torch(module, chunks, *settings):
    with torch.no_grad():
        return torch.stack([module(torch.tensor(x), *settings).clone() for x in chunks])


class Ring(T.Module):
    """It writes to a buffer, a parameter and a plain tensor of integers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(3, 2), persistent=False)
        self.gain = T.Parameter(torch.ones(2), requires_grad=False)
        self.count = torch.zeros(2, dtype=torch.int64)

    def forward(self, x):
        self.past.index_copy_(0, self.count[:1] % 3, x[None])
        with torch.no_grad():
            self.count[:1].add_(1)
        self.gain.mul_(0.5)
        return self.past.sum(0) + self.gain


@pytest.mark.parametrize("form", ["export", "decomposed", "trace", "script"])
def test_writes_in_place_are_kept_under_scan(form):
    module, chunks = Ring(), randn(5, 2)
    if form in ("decomposed", "trace"):  # There, torch saves a write only if it is to a buffer.
        module.register_buffer("count", vars(module).pop("count"))
    model = reopen(module, [torch.ones(2)], form)
    expected = in_torch(module, chunks)
    assert_close(scanned(model, chunks), expected)
    assert_close(streamed(model, chunks)[0], expected)
    with pytest.raises(ValueError, match=r"nn\.run"):
        model(chunks[0])


def test_an_embedding_limits_the_norms_in_its_table():
    module, ids = T.Embedding(4, 3, max_norm=0.5), torch.tensor([1, 2, 1])
    y, model = nn.run(reopen(module, [ids], "export"), ids.numpy())
    assert_close(y, module(ids))
    assert_close(model.weight, module.weight)


@torch.jit.script
class Mean:
    def __init__(self):
        self.total = torch.zeros(2)


class Diary(T.Module):
    """State that grows, is not a tensor, or is not there at first."""

    seen: list[torch.Tensor]
    last: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.register_buffer("all", torch.zeros(0))
        self.weight = T.Parameter(torch.ones(2))
        self.seen, self.last, self.steps, self.mean = [], None, 0, Mean()

    def forward(self, x):
        self.all = torch.cat([self.all, x])
        self.seen.append(x * 2)
        self.seen[0].add_(1)
        self.mean.total = self.mean.total + x
        self.steps += 1
        last = self.last
        self.last = self.weight if torch.jit.is_scripting() else self.weight.data
        y = self.all.sum() + torch.stack(self.seen).sum(0) + self.mean.total / self.steps
        return y if last is None else y * last


@pytest.mark.parametrize("step", [nn.run, jax.jit(nn.run)])
def test_any_attribute_of_a_script_is_kept(step):
    module, chunks = T.Sequential(Diary()), randn(4, 2)
    outputs, model = streamed(reopen(module, [], "script"), chunks[:3], step=step)
    assert_close(outputs, in_torch(module, chunks[:3]))
    assert list(nn.state_dict(model)) == list(module.state_dict())
    assert_close(nn.state_dict(model)["0.all"], module[0].all)
    module[0].weight.data.mul_(3)
    model = pickle.loads(pickle.dumps(nn.load_state_dict(model, module.state_dict())))
    assert_close(step(model, chunks[3])[0], in_torch(module, chunks[3:])[0])


def test_a_layer_may_call_a_stateful_model_twice():
    class Twice(nn.Layer):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x, ctx):
            return self.inner(x, ctx=ctx) + self.inner(x, ctx=ctx)

    chunks = randn(2, 2)
    expected = in_torch(Diary(), chunks.repeat(2, 0)).reshape(2, 2, 2).sum(1)
    assert_close(streamed(Twice(reopen(Diary(), [], "script")), chunks)[0], expected)


def test_silero_vad_streams():
    if (package := importlib.util.find_spec("silero_vad")) is None:
        pytest.skip("silero-vad is not installed")
    path = Path(package.origin).parent / "data" / "silero_vad.jit"
    time = np.arange(12 * 512, dtype=np.float32).reshape(12, 1, 512) / 16000
    voice = sum(np.sin(2 * np.pi * 130 * k * time * (1 + time)) / k for k in range(1, 9)) * 0.2
    with warnings.catch_warnings(action="ignore"):
        expected = in_torch(torch.jit.load(path), voice, 16000)
    assert expected.max() - expected.min() > 0.1
    step = jax.jit(nn.run, static_argnums=2)
    first, model = streamed(io.load_model(path), voice[:1], 16000, step=step)
    assert_close(np.concatenate([first, scanned(model, voice[1:], 16000)]), expected)


@pytest.mark.slow
def test_a_llama_with_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.5, **sizes)
    ).eval()
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 8},
    )
    ids = torch.tensor([[3, 14, 15, 9, 26]])
    module = transformers.TorchExportableModuleWithStaticCache(copy.deepcopy(llama))
    example = {"input_ids": ids[:, :1], "cache_position": torch.tensor([0])}
    with torch.no_grad():
        model, expected = reopen(module, [], "export", kwargs=example), llama(ids).logits

    def step(model, token):
        return nn.run(model, input_ids=token[0], cache_position=token[1])[::-1]

    logits = jax.lax.scan(step, model, (ids.numpy().T[..., None], np.arange(5)[:, None]))[1]
    assert_close(logits.reshape(expected.shape), expected, 1e-4)


class Masked(torch.nn.Linear):
    def forward(self, x):
        self.weight.detach().mul_(torch.tensor([1.0, 0.0, 1.0]))
        with torch.no_grad():
            self.bias.clamp_(-0.1, 0.1)
        y = torch.nn.functional.linear(x, self.weight, self.bias) * 3
        y.detach()[0].round_()
        z = (y * 2).detach()
        z += x[:, :2]
        return y + z.view(-1, 2)


@pytest.mark.parametrize("form", ["export", "script"])
def test_the_gradient_passes_a_write_that_autograd_does_not_see(form):
    module, x = Masked(3, 2), torch.tensor(randn(4, 3))
    assert_same_gradients(reopen(module, [x], form), module, x)


class Noting(T.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = T.BatchNorm1d(2), torch.zeros(0)

    def forward(self, x):
        y = self.norm(x)
        self.last = y.detach()
        return y


@pytest.mark.parametrize("form", ["export", "decomposed", "trace", "script"])
def test_a_plain_call_may_forget_what_no_result_depends_on(form):
    module, x = Noting().train(form != "script"), torch.tensor(randn(4, 2))
    saved = module if form == "script" else module.norm
    assert_close(reopen(saved, [x], form)(x.numpy()), module(x))
