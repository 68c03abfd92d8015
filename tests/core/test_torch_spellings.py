"""What a torch user types either gives torch's result, or an error with jnd's spelling."""

import pytest

import jnd
from tests.support.reference import assert_close, randn, torch

X = randn(2, 3, 4)
# Each is run with `x` and `t` from either library.
SAME = """
x.sum(dim=1, keepdim=True); x.mean(dim=(0, 2)); x.prod(dim=0); x.logsumexp(dim=1, keepdim=True)
x.amax(dim=1); x.amin(dim=(0, 1)); x.argmax(dim=-1, keepdim=True); (x > 0).any(dim=1)
x.std(dim=1, unbiased=True); x.var(dim=1, correction=0, keepdim=True); x.norm(); x.norm(1, dim=2)
x.cumsum(dim=1); x.cumprod(1); x.cummax(dim=2).values; x.argsort(dim=1, descending=True)
x.topk(2, dim=1).indices; x.chunk(2, dim=1)[1]; x.unbind(dim=1)[2]; x.split_with_sizes([1, 3], 2)[1]
t.cat([x, x], dim=1); t.stack([x, x], dim=-1); t.softmax(x, dim=1); t.linalg.norm(x, dim=1)
t.fft.fft(x, dim=1); t.fft.fft2(x, dim=(0, 1)); t.tensordot(x, x, dims=3); t.diff(x, dim=0)
x.flatten(start_dim=1); x.unflatten(dim=2, sizes=(2, 2)); x.unsqueeze(dim=0).squeeze(dim=0)
x.permute(dims=(2, 0, 1)); x.movedim(0, 2); x.swapaxes(0, 1); x[0].t(); x.flip(dims=(0, 2))
x.roll(shifts=1, dims=2); x.tril(diagonal=1); x.tile(2, 1); x.repeat_interleave(2, dim=0)
x.gather(dim=2, index=x.argsort(dim=2)); x.scatter(2, x.argmax(2, keepdim=True), 9.0)
x.masked_fill(x > 0, float("-inf")); x.clamp(min=0); x.clamp(-1, 0.5); x.clamp_max(0); x.neg()
x.narrow(1, 1, 2); x.detach().clone().contiguous().cpu(); x.half().float(); (x * 3).long(); x.int()
x.to(dtype=t.int32); x.scatter(2, x.argmin(2, keepdim=True), value=1.0)
x.bool(); x.to(t.float16); x.type_as(x.int()); x.bfloat16().float(); x.numpy(); x.new_zeros(2, 1)
x.int().new_full((2,), 7); x[:1].expand_as(x); x.ravel().reshape_as(x); x[0].mm(x[1].T)
x.add(1).sub(x).mul(2).div(4); x.gt(0).logical_and(x.le(1)); x.eq(x); x * x.dim() * x.numel()
"""
EXPLAINED = {
    "x.view(-1)": r"x\.reshape",
    "x.repeat(2, 1, 1)": r"x\.tile.*repeat_interleave",
    "x.max(dim=1)": r"x\.max\(axis=.*x\.argmax",
    "jnd.sort(x, dim=1)": r"x\.argsort",
    "x.min(1).values": "argmin",
    "x.std(dim=1)": "correction=1",
    "jnd.median(x, dim=1)": 'method="lower"',
    "x.split(2, 1)": "split_with_sizes",
    "jnd.split(x, 2, dim=2)": "split_with_sizes",
    "x.add_(1)": r"x = x\.add\(",
    "x.masked_fill_(x > 0, 0)": r"x = x\.masked_fill\(",
    "x.nan_to_num_()": r"x = jnd\.nan_to_num\(x",
    "x.normal_()": r"jnd\.random\.normal",
    "x.nonzero()": "argwhere",
    "x.sum().backward()": r"jnd\.grad",
    "x.to('cuda')": r"jax\.devices",
    "x.sum(axis=0, dim=1)": "two names",
    "jnd.zeros(2, 3)": "one tuple",
    "jnd.nn.Parameter(x)": "any float array",
    "jnd.randn(3)": r"jnd\.random\.normal",
}


@pytest.mark.parametrize("code", SAME.strip().replace("\n", "; ").split("; "))
def test_it_means_the_same(code):
    ours, theirs = (eval(code, {"x": t.asarray(X), "t": t}) for t in (jnd, torch))
    assert_close(ours, theirs)


@pytest.mark.parametrize("code", EXPLAINED)
def test_it_is_explained(code):
    with pytest.raises((AttributeError, TypeError), match=EXPLAINED[code]):
        eval(code, {"x": jnd.array(X), "jnd": jnd})


def test_detach_blocks_the_gradient():
    assert jnd.grad(lambda x: x * x.detach())(jnd.array(3.0)) == 3
