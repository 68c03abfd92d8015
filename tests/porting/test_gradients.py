"""A converted module has torch's gradients, or refuses to give any."""

import pickle
import warnings

import jax
import numpy as np
import pytest

from jnd import nn, porting
from tests.io.programs.saving import assert_same_gradients
from tests.porting.modules import Net
from tests.support.reference import assert_close, randn, torch

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.tensor(randn(4, 3))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("trace", [False, True])
def test_the_gradient_stops_where_torchs_does(trace):
    def function(m, x):
        with torch.no_grad():
            target = m.fc(x).max(1, keepdim=True).values
        return checkpoint(m.fc, x, use_reentrant=True) * target + m.fc.weight.data.sum()

    with torch.no_grad():
        model = porting.from_torch(module := Net(function), X, trace=trace)
    assert_same_gradients(model, module, X)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad / grad.size(0), None


reverse = Reversal.apply


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x, bias):
        return (x + bias).sign(), x.argmax(1), (x * 2).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], *output[1:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad, _, other):
        x, places, exp = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 0.5] = 0
        return grad + other * exp, grad * places[:, None]


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, grad):
        return grad * 7


def with_functions(m, x):
    signs, places, exp = Sign.apply(y := reverse(m.fc(x), 3), m.fc.bias)
    Halving.apply(z := y + 1)
    return signs * x + exp * places[:, None] + z * x.size(0)


def with_hooks(m, x):
    y = m.fc(x)
    before = y.sin()
    y.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
    y.register_hook(lambda grad: grad * x)
    if (z := x * 2).requires_grad:
        z.register_hook(torch.neg)
    return before + y * z


def hooked_from_outside():
    module = Net(lambda m, x: m.act(m.fc(x)) * m.fc.weight.sum(), act=torch.nn.Tanh())
    module.fc.weight.register_hook(lambda grad: grad * torch.tensor([1, 0, 2]))
    module.act.register_full_backward_hook(lambda m, grads, _: (grads[0].clamp(min=0),))
    module.act.register_full_backward_pre_hook(lambda m, grads: (grads[0] - 1,))
    module.register_full_backward_hook(lambda m, _, grads: setattr(m, "seen", grads[0]))
    return module


@pytest.mark.parametrize(
    "build", [lambda: Net(with_functions), lambda: Net(with_hooks), hooked_from_outside]
)
def test_backward_code_is_captured(build):
    model = pickle.loads(pickle.dumps(porting.from_torch(module := build(), X[:2])))
    assert_same_gradients(model, module, X)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y * x


def test_a_second_derivative_under_vmap():
    model, x = porting.from_torch(Net(lambda m, x: Exp.apply(x)), X[0]), X.clone().requires_grad_()
    (first,) = torch.autograd.grad(Exp.apply(x).sum(), x, create_graph=True)
    second = jax.grad(lambda x: jax.grad(lambda x: model(x).sum().data)(x).sum())
    assert_close(jax.vmap(second)(X.numpy()), torch.autograd.grad(first.sum(), x)[0])


def hooked(hook):
    def function(m, x):
        (y := m.fc(x)).register_hook(lambda grad: hook(m, grad))
        return m.head(y) * m.scale

    return Net(function, head=torch.nn.Linear(3, 2), scale=torch.ones(()))


def with_removed_hook(m, x):
    (y := m.fc(x)).register_hook(torch.neg).remove()
    return m.head(y)


def with_older_hook():
    module = hooked(lambda m, grad: None)
    module.fc.register_backward_hook(lambda *args: None)
    return module


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: hooked(lambda m, grad: torch.tensor(grad.numpy())), "numpy"),
        (lambda: hooked(lambda m, grad: grad * np.random.rand()), "draws"),
        (lambda: hooked(lambda m, grad: setattr(m, "scale", grad.max())), "assigns to 'scale'"),
        (lambda: hooked(lambda m, grad: grad + torch.randn_like(grad)), "draws"),
        (lambda: Net(with_removed_hook, head=torch.nn.Linear(3, 2)), "removed"),
        (with_older_hook, "register_backward_hook"),
    ],
)
def test_other_backward_code_refuses_only_the_gradients_that_pass_through_it(build, cause):
    model = porting.from_torch(module := build(), X)
    step = nn.value_and_grad(lambda m: m(X.numpy()).sum())
    with pytest.raises(ValueError, match=f"would not be torch's.*{cause}"):
        step(model)
    loss, grads = step(nn.set_trainable(model, False, "fc"))
    assert_close(loss, module(X).sum())
    assert_close(grads.head.weight, module.fc(X).sum(0).expand(2, 3))


class Branching(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight if x.sum() > 0 else x


@pytest.mark.parametrize("trace", [False, True])
def test_a_script_or_a_trace_has_no_hooks(trace):
    (module := Branching(3, 3)).weight.register_hook(torch.neg)
    with warnings.catch_warnings(action="ignore"):
        model = porting.from_torch(module, X.abs(), trace=trace)
    assert_close(model(abs(X.numpy())), module(X.abs()))
    with pytest.raises(ValueError, match="lacks a gradient hook"):
        nn.value_and_grad(lambda m: m(abs(X.numpy())).sum())(model)
